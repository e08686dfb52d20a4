# DDPG sized for a small task. Pass --data, and --env if there is a simulator.
learner:
  name: ddpg
  hidden: [64, 64]
seeds: 8
steps: 30000
