# CQL sized for a small task. Pass --data, and --env if there is a simulator.
learner:
  name: cql
  hidden: [64, 64]
  learning_rate: 0.001
seeds: 8
steps: 20000
