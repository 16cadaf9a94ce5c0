"""`launch.py KEY=VALUE...`: two steps of unedited verl under real Ray, on the real vLLM, in the working directory."""

import json
import os
import subprocess
import sys
from pathlib import Path

from rlconform.resources import LLAMA
from rlconform.standins.vllm import OFFLINE
from rlconform.worker.network import leave_the_network

ROLLOUT = "name=vllm n=4 temperature=0.8 tensor_model_parallel_size=1 enforce_eager=true max_model_len=128"
ROLLOUT += " max_num_seqs=1 max_num_batched_tokens=256 agent.num_workers=1 calculate_log_probs=true"
ROLLOUT += " log_prob_micro_batch_size_per_gpu=4 checkpoint_engine.update_weights_bucket_megabytes=4"
ACTOR = "strategy=fsdp2 ppo_mini_batch_size=4 ppo_micro_batch_size_per_gpu=1 optim.lr=1e-2 use_kl_loss=true"
ACTOR += " use_torch_compile=false checkpoint.save_contents=[model,hf_model]"
OTHERS = """
data.train_files=rows.jsonl data.val_files=rows.jsonl data.train_batch_size=4 data.shuffle=false
data.max_prompt_length=64 data.max_response_length=16 data.dataloader_num_workers=0 algorithm.adv_estimator=grpo
reward.num_workers=1 reward.custom_reward_function.path=reward.py trainer.logger=[console,file] trainer.device=cpu
trainer.n_gpus_per_node=1 trainer.total_training_steps=2 trainer.val_before_train=false trainer.save_freq=1
trainer.default_local_dir=run transfer_queue.backend.SimpleStorage.num_data_storage_units=1
ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=1 +ray_kwargs.ray_init.include_dashboard=false
"""
KEYS = [
    *(f"actor_rollout_ref.rollout.{key}" for key in ROLLOUT.split()),
    *(f"actor_rollout_ref.actor.{key}" for key in ACTOR.split()),
    *(f"actor_rollout_ref.ref.{key}" for key in ("strategy=fsdp2", "log_prob_micro_batch_size_per_gpu=4")),
    *(f"actor_rollout_ref.model.{key}" for key in (f"path={LLAMA}", "use_remove_padding=false")),
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    *OTHERS.split(),
]

if __name__ == "__main__":
    assert leave_the_network(), "Ray would query cloud metadata addresses"
    Path("ray_bootstrap_config.yaml").write_text("{}")
    Path("reward.py").write_text("def compute_score(solution_str, **_):\n    return float(len(solution_str) % 3)")
    about = {"data_source": "any", "reward_model": {"ground_truth": ""}}
    rows = ({"prompt": [{"role": "user", "content": f"Count to {n}."}], **about} for n in range(8))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).absolute().parent)]))
    os.environ.update(OFFLINE, HOME=str(Path.cwd()), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(PYTHONPATH=path, VERL_USE_EXTERNAL_MODULES="cpu_host", VERL_ENGINE_DEVICE="cuda")
    os.environ.update(VERL_PLATFORM="cpu", TORCHDYNAMO_DISABLE="1", VERL_FILE_LOGGER_PATH="metrics.jsonl")
    sys.exit(subprocess.call([sys.executable, "-m", "verl.trainer.main_ppo", *KEYS, *sys.argv[1:]]))
