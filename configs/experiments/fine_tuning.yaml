# For scripts/reproductions/fine_tuning.py: reduced in scale, for a laptop.
seeds: 4
episodes: 20
warm_start:
  env: Hopper-v5
  logged_steps: 100000
  steps: 400
  learners:
    td3_bc: {steps: 30000, learner: {hidden: [64, 64]}}
    iql: {steps: 30000, learner: {hidden: [64, 64], learning_rate: 0.001, actor_decay_steps: 30000}}
fine_tuning:
  env: Pendulum-v1
  logged_steps: 1000
  online: {steps: 2000, warmup: 200}
  from_scratch: {hidden: [64, 64]}
  learners:
    rebrac: {steps: 10000, learner: {hidden: [64, 64], actor_penalty: 0.1}}
