# ReBRAC as in Tarasov and others (2023), with their penalties for hopper-medium. (actor_penalty, critic_penalty) is
# (0.001, 0.01) for halfcheetah-medium, and (0.05, 0.1) for walker2d-medium.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: rebrac
  hidden: [256, 256, 256]
  batch_size: 1024
  averaged_policy: false
  actor_penalty: 0.01
  critic_penalty: 0.01
  reward_scaling: none
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
