# For scripts/reproductions/extrapolation.py: the sizes of Fujimoto, Meger and Precup (2019). Meant for an accelerator.
scale: paper's scale
learners:
  bcq: {hidden: [400, 300], vae_hidden: [750, 750]}
  ddpg: {hidden: [400, 300], actor_learning_rate: 0.0001, weight_decay: 0.01}  # The agent too.
  dqn: {hidden: [400, 300]}
  bc: {hidden: [400, 300]}
  vae_bc: {hidden: [750, 750]}
agent: {steps: 1000000, rollout_every: 5000, checkpoint_every: 50000}
offline: {seeds: 5, steps: 1000000, rollout_every: 5000, checkpoint_every: 50000}

final_buffer:
  agent: {noise: 0.5}
concurrent:
  agent: {noise: 0.1, seeds: 5}
  beside: [ddpg, bcq, dqn, bc, vae_bc]
# These two log the best of the concurrent agents.
imitation:
  log: {steps: 1000000}
imperfect:
  log: {steps: 100000, noise: 0.3, epsilon: 0.3}
