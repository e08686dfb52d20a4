# Fitted Q iteration sized for a small task such as CartPole. Pass --data, and --env if there is a simulator.
learner:
  name: fqi
  hidden: [64, 64]
  rounds: 100
  steps_per_round: 250
seeds: 8
