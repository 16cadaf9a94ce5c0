"""Recording verl, and any trainer that is built on it. Its driver hands `update_actor` the whole batch."""

import functools
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.protocol.settings import MODEL, run_settings
from rlconform.recording.recorder import RECORDER
from rlconform.recording.rows import FIELDS, of_verl

# Images and an MoE's routing stay where they are.
COLUMNS = ["prompts", "responses", "response_mask", "loss_mask", "uid", *sorted(set().union(*FIELDS.values()))]


class TappedUpdate:
    def __init__(self, package: str, call: Any) -> None:
        self.package, self.call = package, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with RECORDER.guarded():
            if RECORDER.wants_a_step():
                _record(self.package, next(iter([*args, *kwargs.values()])))
        return self.call(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A worker group is sent to processes that may not have the recorder."""
        return operator.itemgetter(0), ([self.call],)


def tap_worker_groups(module: Any) -> None:
    original, package = module.func_generator, module.__name__.partition(".")[0]

    @functools.wraps(original)
    def func_generator(group: Any, method_name: str, *args: Any, **kwargs: Any) -> Any:
        call = original(group, method_name, *args, **kwargs)
        return TappedUpdate(package, call) if method_name.endswith("update_actor") else call

    module.func_generator = func_generator


def tap_the_logger(module: Any) -> None:
    if not (log := getattr(getattr(module, "Tracking", None), "log", None)):  # Another package's module of that name.
        return

    @functools.wraps(log)
    def log_and_record(*args: Any, **kwargs: Any) -> Any:
        with RECORDER.guarded():
            given = dict(zip(("self", "data", "step"), args, strict=False)) | kwargs
            RECORDER.add_metrics(given["step"], given["data"])
        return log(*args, **kwargs)

    module.Tracking.log = log_and_record


def _trainer() -> Any:
    """The caller that has the job's config."""
    frame: Any = sys._getframe()
    while frame and not hasattr(getattr(frame.f_locals.get("self"), "config", None), "actor_rollout_ref"):
        frame = frame.f_back
    if not frame:
        raise LookupError("no caller of update_actor has a `config` with `actor_rollout_ref`")
    return frame.f_locals["self"]


def _record(package: str, batch: Any) -> None:
    from omegaconf import OmegaConf

    trainer = _trainer()

    def value_of(key: str) -> Any:
        value = OmegaConf.select(trainer.config, key, throw_on_resolution_failure=False)
        return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value

    if not RECORDER.steps:
        device = value_of("trainer.device") or "cuda"
        RECORDER.begin(package, device, value_of(f"{MODEL}.path"), run_settings(value_of), value_of)
    tensors, labels = _contents(batch)
    rows, number = list(of_verl(tensors)), int(getattr(trainer, "global_steps", len(RECORDER.steps) + 1))
    for own in (row.columns for row in rows if "loss_mask" in row.columns):  # Older tool loops keep the mask there.
        own["response_mask"] = own["loss_mask"][-len(own["responses"]) :]  # type: ignore[index]
    has_no_export = RECORDER.record["settings"]["lora"]  # verl's does not load.
    RECORDER.add_step(number, rows, labels, weights_before(number, value_of, has_no_export))


def _contents(batch: Any) -> tuple[Any, list[str] | None]:
    """Its tensors, and the id of each row's group. v1 passes the keys of its rows, some of which are only padding."""
    if hasattr(batch, "partition_id"):
        import transfer_queue

        keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
        batch = transfer_queue.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=COLUMNS)
    tensors, others = (batch.batch, batch.non_tensor_batch) if hasattr(batch, "meta_info") else (batch, batch)
    return tensors, [str(label) for label in others["uid"]] if "uid" in others.keys() else None  # noqa: SIM118


def weights_before(number: int, value_of: Callable[[str], Any], has_no_export: bool = False) -> str | Path | None:
    """Where a job with verl's config has the weights with which that step began, if it has them anywhere."""
    if not RECORDER.steps and number <= max(value_of("trainer.critic_warmup") or 0, 1):
        return None if value_of(f"{MODEL}.lora_adapter_path") else RECORDER.record["model"]
    resumed = not RECORDER.steps and value_of("trainer.resume_mode") == "resume_path"
    usual = Path(value_of("trainer.default_local_dir") or "", f"global_step_{number - 1}")
    folder = value_of("trainer.resume_from_path") if resumed else usual
    return None if has_no_export else Path(folder, "actor/huggingface")
