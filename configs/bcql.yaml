# Batch-constrained Q-learning, for categorical observations. Pass --data.
learner:
  name: bcql
  threshold: 0.3
