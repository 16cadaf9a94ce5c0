#!/usr/bin/env bash
# RLOO on GSM8K with Qwen2-7B-Instruct. Convert the data first: python -m rlref.data.gsm8k RAW_FOLDER
#
#   [device_name=cuda|npu|cpu] run_qwen2-7b.sh [key=value ...]
set -euo pipefail

device_name=${device_name:-cuda}

common=(
    algorithm.adv_estimator=rloo
    algorithm.use_kl_in_reward=true
    algorithm.kl_penalty=kl
    algorithm.kl_ctrl.kl_coef=0.001
    "data.train_files='$HOME/data/gsm8k/train.parquet'"
    "data.val_files='$HOME/data/gsm8k/test.parquet'"
    data.train_batch_size=1024
    data.max_prompt_length=512
    data.max_response_length=1024
    data.filter_overlong_prompts=true
    actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct
    actor_rollout_ref.actor.optim.lr=1e-6
    actor_rollout_ref.actor.ppo_mini_batch_size=256
    actor_rollout_ref.rollout.n=5
    trainer.device="$device_name"
    trainer.project_name=rloo_gsm8k
    trainer.experiment_name=qwen2_7b
    trainer.total_epochs=15
    trainer.test_freq=5
    trainer.save_freq=20
)

case $device_name in
    cuda) on_device=(trainer.n_gpus_per_node=8) ;;
    npu)
        export ASCEND_RT_VISIBLE_DEVICES=${ASCEND_RT_VISIBLE_DEVICES:-0,1,2,3,4,5,6,7}
        on_device=(trainer.n_gpus_per_node=8 trainer.test_freq=100)
        ;;
    cpu) on_device=(trainer.n_gpus_per_node=1) ;;
    *)
        echo "device_name must be cuda, npu or cpu." >&2
        exit 2
        ;;
esac

# Of two values for a key the later one wins, so the caller's arguments come last.
exec python3 -m rlref.main_ppo "${common[@]}" "${on_device[@]}" "$@"
