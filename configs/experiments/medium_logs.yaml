# Every learner for continuous actions on the logs that scripts/reproductions/medium_logs.py writes.
# Reduced in scale, for a laptop. As in its paper, ReBRAC's penalty is chosen for each task.
learner:
  hidden: [64, 64]
seeds: 4
first_seed: 300
steps: 50000
rollout_every: 5000
rollout_episodes: 3
checkpoint_every: 25000
sweep:
  data:
    - {data: logs/Hopper-v5.h5, env: Hopper-v5, learners: {rebrac: {actor_penalty: 0.25}}}
    - {data: logs/HalfCheetah-v5.h5, env: HalfCheetah-v5, learners: {rebrac: {actor_penalty: 0.005}}}
    - {data: logs/Walker2d-v5.h5, env: Walker2d-v5, learners: {rebrac: {actor_penalty: 0.1}}}
  learner:
    - rebrac
    - td3_bc
    - {name: td3_bc, layer_norm: false, averaged_policy: false}  # As in its paper.
    - {name: iql, steps: 30000, learning_rate: 0.001, actor_decay_steps: 30000}
    - {name: cql, steps: 30000, batch_size: 100, learning_rate: 0.001, actor_learning_rate: 0.0003, penalty_samples: 5}
    - bcq
    - {name: fql, steps: 30000, learning_rate: 0.001, distillation_weight: 3}
    - {name: edac, steps: 30000, batch_size: 128, learning_rate: 0.001, layer_norm: true}
    - bc
    - vae_bc
    - ddpg
