# For scripts/reproductions/extrapolation.py: a tenth of the paper's steps or less, and small networks, for a laptop.
scale: reduced scale
learners:
  bcq: {hidden: [64, 64]}
  ddpg: {hidden: [64, 64]}  # The agent too.
  dqn: {hidden: [64, 64]}
  bc: {hidden: [64, 64]}
  vae_bc: {hidden: [64, 64]}
agent: {steps: 100000, rollout_every: 10000, rollout_episodes: 5, checkpoint_every: 20000}
offline: {seeds: 4, steps: 40000, rollout_every: 5000, rollout_episodes: 5, checkpoint_every: 20000}

final_buffer:
  agent: {noise: 0.5}
concurrent:
  agent: {noise: 0.1, seeds: 4}
  beside: [ddpg, bcq]
# These two log the best of the concurrent agents.
imitation:
  log: {steps: 100000}
imperfect:
  log: {steps: 100000, noise: 0.3, epsilon: 0.3}
