"""This package holds the latent POMDP behind a confounded log: its model, inference, fitting and planning."""
