"""One update, and whole runs, through verl's own trainers and workers."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from rlconform.backends.intercept import Stop, run_until, takes
from rlconform.backends.keys import under
from rlconform.backends.tensors import live_values, over_response
from rlconform.backends.verl.checkout import IF_RENAMED
from rlconform.backends.verl.entrypoints import OWN_PROMPTS, VerlPart
from rlconform.backends.verl.megatron import watching_megatron
from rlconform.backends.verl.runs import in_turn, places_of, stop_at
from rlconform.backends.verl.samplers import NEEDS_A_LOOP, Episode, padded
from rlconform.backends.verl.steps import Steps
from rlconform.backends.verl.teachers import of_the_samples, scripted_teacher
from rlconform.backends.verl_like.training import FIELDS, Training
from rlconform.backends.watch import Watch
from rlconform.oracles.losses import POLICY_LOSSES
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment
from rlconform.protocol.request import Settings
from rlconform.protocol.training import Trained, Update, Updated
from rlconform.resources import LLAMA
from rlconform.standins import NO_CHECKPOINT, REQUEST_VALUES, STITCHED, do_nothing

# What a worker scored, under the protocol's names and verl's.
SCORES: dict[str, dict[str, tuple[str, ...]]] = {
    "actor": {"log_probs": ("old_log_probs",), "entropy": ("entropys", "entropy")},
    "critic": {"values": ("values",)},
}
THROUGH_FIT = "RLCONFORM_THROUGH_FIT"
PLAIN_UPDATE: dict[str, Any] = {
    "model": LLAMA,
    "samples": [{"prompt": [63], "response": [token], "mask": [1], "images": []} for token in (48, 49)],
    "settings": {},
    "split": {"size": 1},
    "packed": False,
    "dtype": "float32",
}


class VerlTraining(VerlPart, Training):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps.startup)
        self.steps = steps

    @property
    def device_name(self) -> str:
        return "cuda" if self.stack.device == "cpu" else self.stack.device

    def engine_keys(self, entrypoint: str, dtype: str, packed: bool, ranks: int) -> Settings:
        return self.steps.engine_keys(entrypoint, dtype, packed, ranks)

    def watching(self, watch: Watch) -> AbstractContextManager[object]:
        return watching_megatron(self.stack, watch) if "megatron" in self.adapter.engines else nullcontext()

    def _goes_through_fit(self, entrypoint: str) -> bool:
        if entrypoint != "v0" or (self.stack.can.agent_loop and not self.adapter.entrypoint):
            return True
        if os.environ["WORLD_SIZE"] == "1":  # Ranks inherit the answer.
            whole = not self.steps.has_its_own_loop(entrypoint) and self.steps.takes_a_step(entrypoint)
            os.environ[THROUGH_FIT] = str(whole)
        return os.environ[THROUGH_FIT] == "True"

    def update(self, role: str, entrypoint: str, **request: Any) -> Updated:
        self._require_architecture(role, request["model"])
        if os.environ["WORLD_SIZE"] != "1":  # The worker that started the ranks has the control.
            return super().update(role, entrypoint, **request)
        self._goes_through_fit(entrypoint)  # Finding out takes a step, which must not be watched with the update.
        route, ranks = f"an update of the {role} in its {entrypoint} trainer", request["ranks"]
        control = functools.partial(self.update, role, entrypoint, **PLAIN_UPDATE, ranks=ranks)
        if ranks > 1:  # Each attempt that fails costs a new start of the ranks.
            route += " with FSDP2 on two ranks"
            if obstacle := self.stack.obstacle(route, control):
                raise obstacle
        with self._loss_may_need_more(control, request["settings"]), self.stack.require_control_passes(route, control):
            return super().update(role, entrypoint, **request)

    def _loss_may_need_more(self, control: Callable[..., object], settings: Settings) -> AbstractContextManager[None]:
        """A loss of a fork's own may read a key that only the fork's recipes set."""
        name = settings.get("policy_loss.loss_mode", "vanilla")
        if name in POLICY_LOSSES:
            return nullcontext()
        with_the_loss = functools.partial(control, settings={"policy_loss.loss_mode": name})
        return self.stack.require_control_passes(f"an update with {name}", with_the_loss, hook="needs_of")

    def _require_architecture(self, role: str, path: str) -> None:
        from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, AutoConfig

        config = AutoConfig.from_pretrained(path)
        name = config.model_type
        if hasattr(config, "vision_config") and not self.stack.code.mentions(
            name
        ):  # Each needs code for its positions.
            raise Unsupported(f"the stack has no {name} architecture")
        if "megatron" in self.adapter.engines:
            return
        if role == "critic" and not self.stack.can.critic_head_from_checkpoint:
            raise Unsupported("the stack has no critic that loads its value head from the checkpoint")
        if role == "critic" and type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
            raise WrongEnvironment(f"verl's critic needs a token classifier, which transformers lacks for {name}")

    def sample_keys(self, request: Update) -> Settings:
        if request.role == "sft":
            return super().sample_keys(request)
        size, entrypoint = request.split.get("size", 1), request.entrypoint
        sizes = {f"{section}.log_prob_micro_batch_size_per_gpu": size for section in ("rollout", "ref")}
        keys = under("actor_rollout_ref", sizes) | {"trainer.critic_warmup": 2 if request.role == "critic" else 0}
        if request.role == "actor":
            keys |= under("actor_rollout_ref.actor", self.stack.can.engine.single_update)
        return self.steps.one_step_keys(entrypoint, len(request.samples), 1, 8) | self.stack.optional_keys(
            entrypoint, keys
        )

    def one_update(self, request: Update, config: Any, watch: Watch) -> Any:
        """A real step. The worker gets the request's fields in place of those that the step computed."""
        role, entrypoint = request.role, request.entrypoint
        samples: Any = request.samples
        REQUEST_VALUES.use()
        if role == "sft":
            with NO_CHECKPOINT.patch(self.stack.public("CheckpointHandler"), save_checkpoint=do_nothing):
                return self.run_sft(config, watch, request.dtype)
        episodes = [Episode(s["prompt"], s["response"], s["mask"], 0.0, images=s["images"]) for s in samples]
        rows: dict[int, dict[str, Any]] = {sample["response"][0]: {} for sample in samples}

        def keep(fields: Mapping[str, Any]) -> None:
            rows.get(int(fields["responses"][0]), {}).update(fields)

        def swap(updated: str, tensors: Any) -> None:
            if updated == role:
                _write_fields(tensors, [samples[place] for place in places_of(episodes, tensors)])

        sample, log = in_turn([[episode] for episode in episodes]), stop_at(f"{role}/", watch.log)
        with (
            suppress(Stop),
            self.steps.cluster(entrypoint, config, sample, request.dtype, log) as cluster,
            self.steps.after_each_merge(cluster, keep),
            scripted_teacher(self.stack, of_the_samples(samples)) if "teacher" in samples[0] else nullcontext(),
        ):
            cluster.before_update = swap
            if self._goes_through_fit(entrypoint):
                self.startup.run_main(entrypoint, config)
            else:
                self._update_without_fit(role, config, episodes, watch)
        if role not in watch.gradients and os.environ["RANK"] == "0":
            raise NotAdapted(f"the stack's step makes no update of the {role} with a torch optimizer")
        return _scores(role, samples, list(rows.values()))

    def _update_without_fit(self, role: str, config: Any, episodes: list[Episode], watch: Watch) -> None:
        """For a trainer with a rollout of its own. Its start-up and its workers are still the real ones."""
        STITCHED.use()
        if self.stack.model_config(config.actor_rollout_ref.model.path).processor:
            raise NotAdapted(NEEDS_A_LOOP)
        trainer_class = type(self.startup.trainer("v0", copy.deepcopy(config)))
        (trainer,) = run_until(trainer_class, "fit", lambda: self.startup.run_main("v0", config))["args"]
        batch = self._sampled(trainer, config, episodes)
        for name in ("advantages", "returns"):  # For a request that has none.
            batch.batch[name] = batch.batch["responses"] * 0.0
        if config.trainer.get("balance_batch", True) and takes(
            getattr(trainer, "_balance_batch", do_nothing), "metrics"
        ):
            trainer._balance_batch(batch, metrics={})  # A fault that depends on the rows' order then shows as in `fit`.
        batch.meta_info["global_token_num"] = batch.batch["attention_mask"].sum(-1).tolist()
        workers = trainer.critic_wg if role == "critic" else trainer.actor_rollout_wg

        def step(of_the_trainer: str, of_a_worker: str) -> Any:
            """Later generations prepare the batch for a worker in a method of the trainer."""
            result = (getattr(trainer, of_the_trainer, None) or getattr(workers, of_a_worker))(batch)
            return result[0] if isinstance(result, tuple) else result

        if role == "critic":
            batch.union(step("_compute_values", "compute_values"))
        else:  # verl 0.1 scores as it samples.
            batch.union(batch if "old_log_probs" in batch.batch else step("_compute_old_log_prob", "compute_log_prob"))
        output = step(f"_update_{role}", f"update_{role}")
        watch.log(1, self.stack.public("reduce_metrics")(output.meta_info["metrics"]))

    def _sampled(self, trainer: Any, config: Any, episodes: list[Episode]) -> Any:
        """The episodes as a batch: from the engine in the actor's worker, where that samples from plain prompts."""
        from_dict, pad = self.stack.public("DataProto").from_dict, trainer.tokenizer.pad_token_id
        widths = config.data.max_prompt_length, config.data.max_response_length
        if self.stack.can.agent_loop or self.stack.own_prompts:
            tensors = padded(episodes, *widths, pad)
            tensors["loss_mask"] = tensors["response_mask"]  # As projects call it.
            return from_dict(tensors, meta_info={"temperature": config.actor_rollout_ref.rollout.temperature})
        marks = padded([Episode(list(f"@{row}@".encode()), [], []) for row in range(len(episodes))], widths[0], 0, pad)
        inputs = {key: marks[key].long() for key in ("input_ids", "attention_mask", "position_ids")}
        return trainer.actor_rollout_wg.generate_sequences(from_dict(inputs))

    def run_sft(self, config: Any, watch: Watch, dtype: str) -> None:
        from rlconform.standins.hardware import FILE_STORE

        sft = self.stack.main_module("sft")
        with (
            self.steps.cluster("sft", config, None, dtype, watch.log),
            FILE_STORE.patch(sft, destroy_global_process_group=do_nothing, create=True),
        ):
            sft.main(config)

    def train(self, entrypoint: str, **request: Any) -> Trained:
        if self.stack.own_prompts:
            raise Unsupported(OWN_PROMPTS)
        with self.stack.require_control_passes(
            f"a run of its {entrypoint} trainer", lambda: self.plain_run(entrypoint)
        ):
            result = super().train(entrypoint, **request)
        # An engine inside the worker reads the sampling keys itself, and the adapter has replaced it.
        if entrypoint != "sft" and not self.stack.can.agent_loop:
            result["sampling"] = None
        return result

    def plain_run(self, entrypoint: str) -> None:
        """An update alone may go around a trainer's `fit`."""
        self.update("sft" if entrypoint == "sft" else "actor", entrypoint, **PLAIN_UPDATE, ranks=1)
        if not self._goes_through_fit(entrypoint) and not self.stack.own_prompts:
            self.steps.plain_step(entrypoint)

    def whole_run(self, entrypoint: str, config: Any, respond: Any, watch: Watch) -> None:
        def sample(prompt: list[int], settings: Mapping[str, Any]) -> Episode:
            response, log_probs = respond(prompt, settings)
            return Episode(prompt, response, [1] * len(response), log_probs=log_probs)

        if entrypoint == "sft":
            self.run_sft(config, watch, "float32")
            return
        with self.steps.cluster(entrypoint, config, sample, "float32", watch.log):
            self.startup.run_main(entrypoint, config)
        require_a_log(watch)


def require_a_log(watch: Watch) -> None:
    """The adapter tells a job's steps apart by it."""
    if watch.update_count and not watch.metrics:
        raise NotAdapted(f"the stack logs no step through `Tracking`; {IF_RENAMED}")


def _write_fields(tensors: Any, samples: list[dict[str, Any]]) -> None:
    """In the batch's own layout: padded, or nested."""
    import torch

    responses = tensors["responses"]
    for key in FIELDS.keys() & samples[0].keys():
        if responses.is_nested:
            rows = [torch.tensor(over_response(sample, key)) for sample in samples]
            tensors[FIELDS[key]] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        else:
            tensors[FIELDS[key]] = torch.tensor([over_response(sample, key, responses.shape[1]) for sample in samples])


def _scores(role: str, samples: list[dict[str, Any]], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Before verl 0.4, a worker gives no entropy with its log-probabilities."""
    scores = {}
    for key, names in SCORES[role].items():
        name = next((name for name in names if name in rows[0]), None)
        scores[key] = name and live_values(samples, [row[name] for row in rows])
    return scores
