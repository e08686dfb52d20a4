# Flow Q-learning as in Park, Li and Levine (2025), for D4RL's antmaze umaze and medium. The large mazes take a
# distillation_weight of 3. The paper gives no settings for locomotion.
# Meant for an accelerator. Pass --data and --env.
learner:
  name: fql
  hidden: [512, 512, 512, 512]
  distillation_weight: 10
  relative_value: false
  reward_scaling: none
seeds: 5
steps: 500000
log_every: 1000
checkpoint_every: 50000
rollout_every: 5000
