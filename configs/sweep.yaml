# Eight settings of BCQ with four seeds each, in one compilation. Pass --data, and --env if there is a simulator.
learner:
  name: bcq
  hidden: [64, 64]
sweep:
  learner.learning_rate: [0.0001, 0.0003, 0.001, 0.003]
  learner.gamma: [0.98, 0.99]
seeds: 4
steps: 15000
