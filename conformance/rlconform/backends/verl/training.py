"""verl's engine, whole runs, scripts and choice of device."""

import os
import re
import sys
import types
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from rlconform.backends.adapter import Unsupported
from rlconform.backends.hosts import ray_assigning, simulated_host
from rlconform.backends.intercept import Stop, find, run_until
from rlconform.backends.training import FIELDS, ROWS, Training, live_values, over_response
from rlconform.backends.verl.cluster import local_cluster
from rlconform.backends.verl.entrypoints import Entrypoints
from rlconform.backends.verl.platform import platform_plugins
from rlconform.backends.verl.tokens import token_output
from rlconform.backends.verl_like import model_keys, under
from rlconform.backends.watch import Watch


class FixedLoop:
    """An agent loop whose episode is a sample of the request."""

    def __init__(self, **_: Any) -> None:
        pass

    async def run(self, sampling_params: Any, index: int, **_: Any) -> Any:
        from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

        from rlconform.oracles.media import with_pictures

        row = ROWS[index]
        stream = {"prompt_ids": row["prompt"], "response_ids": row["response"], "response_mask": row["mask"]}
        media = {"images": with_pictures(row["images"])} if row["images"] else {}
        return AgentLoopOutput(
            **stream, multi_modal_data=media, reward_score=0.0, metrics={}, extra_fields={"reward_extra_info": {}}
        )


class VerlTraining(Entrypoints, Training):
    def recipes(self) -> dict[str, str]:
        root = Path(self.source or "")
        scripts = sorted(root.glob("examples/**/*.sh")) if self.source else []
        return {
            str(path.relative_to(root)): str(path)
            for path in scripts
            if "verl.trainer." in path.read_text(errors="replace")
        }

    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> dict[str, Any]:
        if self.device == "sim":
            raise Unsupported("verl's engine needs FSDP, which the simulated device lacks")
        if self.device == "cpu":
            platform_plugins()
        precision = {"param_dtype": {"float32": "fp32", "bfloat16": "bf16"}[dtype], "reduce_dtype": "fp32"}
        engine = {"strategy": "fsdp2", "use_torch_compile": False, "mixed_precision": precision}
        model = {"use_remove_padding": packed}
        if entrypoint == "sft":
            return under("engine", engine) | under("model", model) | {"data.num_workers": 0}
        rollout = {"tensor_model_parallel_size": 1, "agent.num_workers": 1, "calculate_log_probs": False}
        return {
            **under("actor_rollout_ref.actor.fsdp_config", engine),
            **under("actor_rollout_ref.ref.fsdp_config", engine),
            **under("critic.fsdp", engine),
            **under("actor_rollout_ref.rollout", rollout),
            **under("actor_rollout_ref.model", model),
            **under("critic.model", model),
            "actor_rollout_ref.actor.strategy": "fsdp2",
            "critic.strategy": "fsdp2",
            "reward.num_workers": 1,
            "trainer.n_gpus_per_node": ranks,
        }

    def _run(self, entrypoint: str, config: Any, sampler: Any, watch: Watch, prepare: Any = None) -> None:
        tracking = find("Tracking", "verl.utils.tracking:Tracking")
        with ExitStack() as stack:
            queue = stack.enter_context(local_cluster(sampler))
            stack.enter_context(mock.patch.object(tracking, "log", lambda _, data, step, **__: watch.log(step, data)))
            if self.device == "cpu":
                stack.enter_context(_critic_without_flash_attention())
                # Some releases take their padding helpers from flash-attn, except on an NPU.
                with suppress(Unsupported, ImportError):
                    helpers = find("padding helpers", "verl.utils.npu_flash_attn_utils")
                    sys.modules.setdefault("flash_attn.bert_padding", helpers)
            if entrypoint == "sft":
                sft = find("SFT trainer", "verl.trainer.sft_trainer")
                stack.enter_context(mock.patch.object(sft, "destroy_global_process_group"))
                if prepare:
                    stack.enter_context(mock.patch.object(sft.CheckpointHandler, "save_checkpoint"))
                sft.main(config)
                return
            if prepare:
                stack.enter_context(prepare(type(self.idle(entrypoint)), queue))
            self.run_main(entrypoint, config)

    def whole_run(self, entrypoint: str, config: Any, respond: Any, watch: Watch) -> None:
        versions = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 0)

        async def generate(request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
            ids, log_probs = respond(prompt_ids, sampling_params)
            asked = log_probs if sampling_params.get("logprobs") else None
            return token_output(token_ids=ids, log_probs=asked, extra_fields=versions)

        self._run(entrypoint, config, types.SimpleNamespace(generate=generate), watch)

    def one_update(
        self, role: str, entrypoint: str, config: Any, samples: list[dict[str, Any]], packed: bool, watch: Watch
    ) -> Any:
        """The real step, up to the role's update.

        That gets the request's fields in place of those that the step computed.
        """
        scores: dict[str, Any] = {}
        if role == "sft":
            return self._run(entrypoint, config, None, watch, prepare=True)
        if role == "critic" and self.model_config(config.critic.model.path).hf_config.model_type == "qwen3_5_moe":
            raise Unsupported("verl's critic needs a token classifier, which transformers lacks for qwen3_5_moe")
        config.actor_rollout_ref.rollout.agent.default_agent_loop = "fixed"
        vars(find("agent loop", "verl.experimental.agent_loop.agent_loop"))["_agent_loop_registry"]["fixed"] = {
            "_target_": f"{__name__}.FixedLoop"
        }
        for section in (config.actor_rollout_ref.rollout, config.actor_rollout_ref.ref):
            section.log_prob_micro_batch_size_per_gpu = config.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu

        def prepare(trainer_class: Any, queue: Any) -> Any:
            update = getattr(trainer_class, f"_update_{role}")
            infer = trainer_class._compute_old_log_prob
            entropies: list[Any] = []

            def keep_entropy(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                output = infer(trainer, *args, **kwargs)
                entropies.extend(output[0].batch["entropys"] if entrypoint == "v0" else ())
                return output

            def update_on_request(trainer: Any, batch: Any, **kwargs: Any) -> None:
                read = (
                    _swap_padded(batch, samples, entropies)
                    if entrypoint == "v0"
                    else _swap_queued(batch, samples, queue)
                )
                wanted = (
                    {"values": "values"} if role == "critic" else {"log_probs": "old_log_probs", "entropy": "entropy"}
                )
                scores.update(
                    {key: live_values(samples, [row[field] for row in read]) for key, field in wanted.items()}
                )
                output = update(trainer, batch, **kwargs)
                reduce = find("reduce_metrics", "verl.utils.metric:reduce_metrics")
                watch.log(1, reduce(output.meta_info["metrics"]) if entrypoint == "v0" else kwargs["metrics"])
                raise Stop

            methods: dict[str, Any] = {"_compute_old_log_prob": keep_entropy, f"_update_{role}": update_on_request}
            return mock.patch.multiple(trainer_class, **methods)

        with suppress(Stop):
            self._run(entrypoint, config, None, watch, prepare)
        return scores

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        """Those whose name is nowhere in verl's code. What a mapping of free keys holds is passed on, not read."""
        import verl

        words = self.once(
            "words",
            lambda: {
                w
                for f in Path(verl.__file__).parent.rglob("*.py")
                for w in re.findall(r"\w+", f.read_text(errors="replace"))
            },
        )
        keys = [argument.lstrip("+~").partition("=")[0] for argument in arguments if "=" in argument]
        return [
            key
            for key in keys
            if "." in key
            and key.rpartition(".")[2] not in words
            and not re.search(r"kwargs|override_|env_vars|hydra|@", key)
        ]

    def _host(self, stack: ExitStack, host: str, *visible: str) -> list[int]:
        platforms = platform_plugins()
        chosen = stack.enter_context(simulated_host(host, *visible))
        stack.enter_context(mock.patch.object(platforms, "_current_platform", None))
        stack.enter_context(mock.patch("shutil.which", return_value=None))
        stack.enter_context(
            mock.patch("verl.plugin.platform.platform_npu._ensure_torch_npu", return_value=host == "npu")
        )
        os.environ.pop("VERL_PLATFORM", None)
        return chosen

    def place(self, entrypoint: str, model: str, host: str) -> dict[str, Any]:
        config = self.config(entrypoint, model_keys(entrypoint, {"path": model}) | self.recorded_data())
        self.idle("v0" if entrypoint == "sft" else entrypoint)  # No module must be first imported on a simulated host.
        groups = find("worker group", "verl.single_controller.ray.base")
        with ExitStack() as stack:
            self._host(stack, host)
            if entrypoint == "sft":  # It runs under torchrun.
                sft = find("SFT trainer", "verl.trainer.sft_trainer")
                return {
                    "device": run_until(sft, "run_sft", lambda: sft.main(config))["args"][0].trainer.device,
                    "resources": None,
                }
            device = self.trainer(entrypoint, config).config.trainer.device
            pool = groups.RayResourcePool(process_on_nodes=[2], use_gpu=True)
            call = run_until(groups, "placement_group", lambda: pool.get_placement_groups(device_name=device))
        return {"device": device, "resources": sorted(call["kwargs"]["bundles"][0])}

    def device_index(self, host: str, visible: str, assigned: str, narrowed: bool) -> int:
        worker = find("worker", "verl.single_controller.base.worker")
        with ExitStack() as stack:
            chosen = self._host(stack, host, visible)
            stack.enter_context(mock.patch("ray.get_runtime_context", return_value=ray_assigning(assigned)))
            stack.enter_context(mock.patch.object(worker, "is_npu_available", host == "npu", create=True))
            variable = {"cuda": "CUDA", "npu": "ASCEND_RT"}[host]
            os.environ.update({} if narrowed else {f"RAY_EXPERIMENTAL_NOSET_{variable}_VISIBLE_DEVICES": "1"})
            worker.Worker()
        return chosen[-1] if chosen else 0


def _critic_without_flash_attention() -> Any:
    """verl asks for it whatever the config says, and a CPU has none."""
    from transformers import AutoModelForTokenClassification as Classifier

    load = Classifier.from_pretrained
    return mock.patch.object(
        Classifier, "from_pretrained", lambda *a, **k: load(*a, **k | {"attn_implementation": "sdpa"})
    )


def _place_of(samples: Sequence[dict[str, Any]], response: Any) -> int:
    """The trainer has reordered the batch. No two responses start alike."""
    return [sample["response"][0] for sample in samples].index(int(response[0]))


def _swap_padded(batch: Any, samples: list[dict[str, Any]], entropies: list[Any]) -> list[dict[str, Any]]:
    """Write the request's fields into the batch. Returns what each sample had before."""
    import torch

    places = [_place_of(samples, response) for response in batch.batch["responses"]]
    read = [
        {**dict(batch.batch[row].items()), "entropy": entropies[row]} for row in map(places.index, range(len(places)))
    ]
    for key in FIELDS.keys() & samples[0].keys():
        batch.batch[FIELDS[key]] = torch.tensor(
            [over_response(samples[place], key, batch.batch["responses"].shape[1]) for place in places]
        )
    return read


def _swap_queued(batch: Any, samples: list[dict[str, Any]], queue: Any) -> list[dict[str, Any]]:
    import torch

    rows = sorted(
        (queue.rows[batch.partition_id, key] for key in batch.keys),
        key=lambda row: _place_of(samples, row["responses"]),
    )
    read = [dict(row) for row in rows]
    for row, sample in zip(rows, samples, strict=True):
        row.update({FIELDS[key]: torch.tensor(over_response(sample, key)) for key in FIELDS.keys() & sample.keys()})
    return read
