# EDAC as in An and others (2021), for halfcheetah-medium and walker2d-medium. hopper-medium takes 50 critics.
# For SAC-N, set diversity_weight to 0, with 10, 20 and 500 critics for those three.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: edac
  hidden: [256, 256, 256]
  critics: 10
  diversity_weight: 1
  reward_scaling: none
seeds: 5
steps: 3000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
