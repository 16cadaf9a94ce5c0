"""The update and run operations of any stack with verl's config, up to where its own code must be called."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rlconform.adapting.ranks import is_a_rank, on_ranks
from rlconform.backends.keys import under
from rlconform.backends.scripted import one_or_several, write_files
from rlconform.backends.verl_like.checkout import Part, model_keys
from rlconform.backends.verl_like.plug_ins import plug_in_keys
from rlconform.backends.watch import SAMPLING, Watch
from rlconform.protocol.request import Settings
from rlconform.protocol.training import Train, Trained, Update, Updated

ROLES = {"actor": "actor_rollout_ref.actor", "critic": "critic"}


class Training(Part):
    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> Settings:
        """The keys that choose the precision and the layout."""
        raise NotImplementedError

    def one_update(self, request: Update, config: Any, watch: Watch) -> Any:
        """Make it, and return what the engine scored before it."""
        raise NotImplementedError

    def whole_run(self, entrypoint: str, config: Any, respond: Any, watch: Watch) -> None:
        """`respond` takes a prompt's ids and the sampler's settings, and gives a sample's ids and log-probabilities."""
        raise NotImplementedError

    def watching(self, watch: Watch) -> AbstractContextManager[object]:
        """For an engine whose updates torch's own hooks do not show."""
        return nullcontext()

    @property
    def device_name(self) -> str:
        """The device, as the stack knows it."""
        return self.stack.device

    def run_keys(self, entrypoint: str, model: str, folder: str) -> Settings:
        lengths = {} if entrypoint == "sft" else {"data.max_prompt_length": 32, "data.max_response_length": 8}
        trainer = {"default_local_dir": folder, "logger": [], "n_gpus_per_node": 1, "device": self.device_name}
        return model_keys(entrypoint, {"path": model}) | self.stack.optional_keys(
            entrypoint, under("trainer", trainer) | lengths
        )

    def sample_keys(self, request: Update) -> Settings:
        """For one step on the request's samples."""
        count, (descriptor, file) = len(request.samples), tempfile.mkstemp(".json", dir=Path.cwd())
        with os.fdopen(descriptor, "w") as stream:
            json.dump(request.samples, stream)
        keys = {
            **under("data.custom_cls", {"path": str(Path(__file__).with_name("recorder.py")), "name": "FixedDataset"}),
            "data.train_files": file,
            "data.train_batch_size": count,
            "data.shuffle": False,
            "trainer.total_training_steps": 1,
            "trainer.resume_mode": "disable",
        }
        if request.role != "sft":
            keys |= {f"{section}.ppo_mini_batch_size": count for section in ROLES.values()}
            keys |= {"data.val_files": file, "trainer.val_before_train": False, "algorithm.adv_estimator": "rloo"}
        return self.stack.optional_keys(request.entrypoint, keys)

    def update(self, role: str, entrypoint: str, **fields: Any) -> Updated:
        request = Update(role=role, entrypoint=entrypoint, **fields)
        if request.ranks > 1 and not is_a_rank():
            return on_ranks(self.adapter, "update", request.fields_to_send())
        keys = self.run_keys(entrypoint, request.model, "update") | self.sample_keys(request)
        keys |= self.engine_keys(entrypoint, request.dtype, request.packed, request.ranks)
        split, settings = request.split, dict(request.settings)
        sizes = {"micro_batch_size_per_gpu": split.get("size", 1), "use_dynamic_bsz": "tokens" in split}
        if "tokens" in split:
            sizes["max_token_len_per_gpu"] = split["tokens"]
        if role == "sft":
            keys |= under("data", sizes) | {"optim.clip_grad": 1e9}
        else:
            keys["actor_rollout_ref.rollout.temperature"] = settings.pop("temperature", 1.0)
            if role == "critic":
                keys |= {"algorithm.adv_estimator": "gae", "critic.model.path": request.model}
            sizes = {key if key == "use_dynamic_bsz" else f"ppo_{key}": value for key, value in sizes.items()}
            keys |= under(ROLES[role], {**sizes, **settings, "optim.clip_grad": 1e9})
            keys |= self.adapter.needs_of(settings.get("policy_loss.loss_mode", "vanilla"))
        compose = self.stack.launch_config if request.config else self.stack.config
        config = compose(entrypoint, keys | (request.config or {}))
        with Watch() as watch, self.watching(watch):
            scores = self.one_update(request, config, watch)
        if os.environ.get("RLCONFORM_RANK", "0") != "0":  # Only the first rank's answer is read.
            return {"gradient": []}
        return watch.update_result(role, scores)

    def train(self, entrypoint: str, **fields: Any) -> Trained:
        request = Train(entrypoint=entrypoint, **fields)
        model, samples = request.model, request.samples
        tokenizer, rows, counts = self.stack.model_config(model).tokenizer, [], dict.fromkeys(samples, 0)
        for prompt, responses in samples.items():
            question = [{"role": "user", "content": prompt}]
            messages = [*question, {"role": "assistant", "content": tokenizer.decode(responses[0][:-1])}]
            about = {"data_source": "any", "reward_model": {"ground_truth": prompt}, "extra_info": {"prompt": prompt}}
            rows.append({"prompt": question, "messages": messages, **about})
        file = one_or_several(write_files(request.files or [{"format": "parquet", "rows": rows}]))
        keys = self.run_keys(entrypoint, model, request.folder)
        keys |= self.engine_keys(entrypoint, "float32", False, request.ranks)
        keys |= {"data.train_files": file, "data.val_files": file if request.validation else None}
        keys |= plug_in_keys(self.stack, entrypoint, request.plug_ins or ())
        with Watch(request.killed_after, request.disk_full_after) as watch, self.watching(watch):

            def respond(ids: list[int], sampling: Mapping[str, Any]) -> tuple[list[int], list[float]]:
                watch.sampling[tuple(sampling.get(key) for key in SAMPLING)] += 1
                validating = sampling["temperature"] != request.config["actor_rollout_ref.rollout.temperature"]
                prompt = re.findall(r"\d+", tokenizer.decode(ids))[-1]
                if not validating:
                    counts[prompt] += 1
                    watch.prompts.add(prompt)
                response = samples[prompt][0 if validating else (counts[prompt] - 1) % len(samples[prompt])]
                return response, [request.log_prob] * len(response)

            self.whole_run(entrypoint, self.stack.launch_config(entrypoint, keys | request.config), respond, watch)
        return watch.run_result(request.folder)


# The request's fields, under verl's names.
FIELDS = {
    "old_log_probs": "old_log_probs",
    "advantages": "advantages",
    "ref_log_probs": "ref_log_prob",
    "weights": "rollout_is_weights",
    "old_values": "values",
    "returns": "returns",
}
