# IQL sized for a small task. Pass --data, and --env if there is a simulator.
learner:
  name: iql
  hidden: [64, 64]
  learning_rate: 0.001
  actor_decay_steps: 30000
seeds: 8
