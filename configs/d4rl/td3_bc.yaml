# TD3+BC as in Fujimoto and Gu (2021), for the D4RL locomotion datasets.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: td3_bc
  hidden: [256, 256]
  layer_norm: false
  averaged_policy: false
  value_weight: 2.5
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
