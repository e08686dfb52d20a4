# BCQ as in Fujimoto, Meger and Precup (2019), for the D4RL locomotion datasets.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: bcq
  hidden: [400, 300]
  vae_hidden: [750, 750]
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
