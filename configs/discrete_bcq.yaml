# Discrete BCQ sized for a small task such as CartPole. Pass --data, and --env if there is a simulator.
learner:
  name: discrete_bcq
  hidden: [64, 64]
  batch_size: 256
  learning_rate: 0.001
seeds: 8
steps: 20000
