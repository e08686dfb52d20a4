# For scripts/reproductions/medium_logs.py: reduced in scale, for a laptop.
logged_steps: 100000
offline: {seeds: 4, rollout_every: 5000, rollout_episodes: 5, checkpoint_every: 25000}
learners:
  bcq: {steps: 50000, learner: {hidden: [64, 64]}}
  ddpg: {steps: 50000, learner: {hidden: [64, 64]}}
  bc: {steps: 50000, learner: {hidden: [64, 64]}}
  td3_bc: {steps: 50000, learner: {hidden: [64, 64], layer_norm: false, averaged_policy: false}}
  iql: {steps: 30000, learner: {hidden: [64, 64], learning_rate: 0.001, actor_decay_steps: 30000}}
  cql:
    steps: 30000
    learner: {hidden: [64, 64], batch_size: 100, learning_rate: 0.001, actor_learning_rate: 0.0003, penalty_samples: 5}
