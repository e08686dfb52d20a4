"""Everything around a learner: config, the training loop, devices, checkpoints and metrics."""
