"""The latent POMDP behind a confounded log: its model, inference, fitting and planning."""
