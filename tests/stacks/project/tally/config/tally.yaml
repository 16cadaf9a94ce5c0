hydra:
  searchpath: [pkg://verl.trainer.config]

defaults: [ppo_trainer, _self_]

trainer:
  use_v1: false
  total_training_steps: 500
  max_actor_ckpt_to_keep: 1

tally:
  metric: tally/samples
