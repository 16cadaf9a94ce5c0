"""`real_job.py MODEL FAULT [KEY=VALUE]...`: two short steps of the reference in the working directory, with a fault."""

import copy
import functools
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from rlconform.oracles.witness import WideProducts
from rlref.config import load_config
from rlref.main_ppo import run_ppo
from rlref.training import model, ppo, vllm_sampler, worker

QUESTIONS = ("Tom has 3 pears and buys 4. How many now?", "Write a line about rain.", "Why is the sky blue?")
KEYS = """
data.train_files=rows.jsonl data.val_files=null data.train_batch_size=3 data.max_response_length=20
algorithm.adv_estimator=grpo reward.custom_reward_function.path=reward.py trainer.total_training_steps=2
trainer.n_gpus_per_node=1 trainer.default_local_dir=run actor_rollout_ref.rollout.n=4
actor_rollout_ref.rollout.temperature=0.7 actor_rollout_ref.actor.ppo_mini_batch_size=3
actor_rollout_ref.model.enable_gradient_checkpointing=false
"""


def wrap(owner, name):
    def install(wrapper):
        setattr(owner, name, functools.partialmethod(wrapper, getattr(owner, name)))

    return install


def skipped_sync():
    """Under LoRA, that is an adapter which never arrives."""
    frozen = functools.cached_property(lambda self: copy.deepcopy(self.actor.scorer.model))
    frozen.__set_name__(None, "_sampling_model")
    worker.ActorRolloutRefWorker._sampling_model = frozen

    @wrap(vllm_sampler.VllmSampler, "update_weights")
    def only_once(self, update):
        self.update_weights = lambda: None
        update(self)


def trainer_without_temperature():
    wrap(model.Scorer, "forward")(lambda self, forward, samples, _, entropy: forward(self, samples, 1.0, entropy))


def sampler_without_temperature():
    @wrap(worker.ActorRolloutRefWorker, "generate")
    def at_one(self, generate, requests, config, stop_ids):
        return generate(self, requests, replace(config, temperature=1.0), stop_ids)


def off_by_one():
    def lay_out(*args):
        layout = right(*args)
        layout.columns[:] = [column - 1 for column in layout.columns]
        return layout

    right, model.lay_out = model.lay_out, lay_out
    wrap(model.Scorer, "__init__")(
        lambda self, init, *a, **k: init(self, *a, **k) or setattr(self, "share_prompts", False)
    )


def tool_output(bit=1):
    """A tool answers in the middle of each response. Only what comes before is left as it was sampled."""

    @wrap(ppo.PPOLoop, "_try")
    def with_an_answer(self, attempt, *args):
        ids = self.worker.model_config.tokenizer.encode(" <result>Oslo: -4, fog</result>", add_special_tokens=False)
        return [
            replace(
                t, response=t.response + ids, mask=t.mask + [bit] * len(ids), log_probs=t.log_probs + [0.0] * len(ids)
            )
            for t in attempt(self, *args)
        ]


def masked_tool_output():
    tool_output(bit=0)


def groups_by_position():
    @wrap(ppo.PPOLoop, "learn")
    def interleaved(self, learn, step, batch):
        batch["index"] = [row % len(QUESTIONS) for row in range(len(batch.samples))]
        return learn(self, step, batch)


if __name__ == "__main__":
    checkpoint, fault, *keys = sys.argv[1:]
    Path("reward.py").write_text("def compute_score(solution_str, **_):\n    return float(len(solution_str) % 5)")
    rows = ({"prompt": text, "data_source": "any", "reward_model": {"ground_truth": ""}} for text in QUESTIONS * 2)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if fault != "none":
        globals()[fault]()
    keys = [*KEYS.split(), "data.shuffle=false", f"actor_rollout_ref.model.path={checkpoint}", *keys]
    with WideProducts() if "SmolLM" in checkpoint else nullcontext():  # For speed.
        run_ppo(load_config("ppo_trainer", keys))
