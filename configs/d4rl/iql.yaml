# IQL as in Kostrikov, Nair and Levine (2022), for the D4RL locomotion datasets.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: iql
  hidden: [256, 256]
  expectile: 0.7
  inverse_temperature: 3
  actor_decay_steps: 1000000
  reward_scaling: return_span
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
