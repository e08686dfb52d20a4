# The augmented causal model, for a log with offline and online episodes. The latent size is chosen from the log.
learner:
  name: causal
  estimator: augmented
