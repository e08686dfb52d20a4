# BCQ with the sizes and budget of Fujimoto, Meger and Precup (2019), for MuJoCo tasks. Meant for an accelerator.
learner:
  name: bcq
  hidden: [400, 300]
  vae_hidden: [750, 750]
seeds: 5
steps: 1000000
log_every: 1000
checkpoint_every: 50000
