# BCQ sized for a small task such as Pendulum. Pass --data, and --env if there is a simulator.
learner:
  name: bcq
  hidden: [64, 64]
seeds: 8
steps: 15000
