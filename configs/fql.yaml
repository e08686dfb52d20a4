# Flow Q-learning sized for a small task. Pass --data, and --env if there is a simulator.
learner:
  name: fql
  hidden: [64, 64]
  learning_rate: 0.001
seeds: 8
steps: 50000
