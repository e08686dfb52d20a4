# TD3+BC sized for a small task. Pass --data, and --env if there is a simulator.
learner:
  name: td3_bc
  hidden: [64, 64]
seeds: 8
steps: 50000
