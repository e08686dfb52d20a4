# CQL (Kumar and others, 2020) with the fixed penalty of d3rlpy's reproduction, for the D4RL locomotion datasets.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: cql
  hidden: [256, 256, 256]
  penalty_weight: 5
  reward_scaling: none
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
