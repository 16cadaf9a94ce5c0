"""The weights that an update starts from, and what it leaves of its move."""

from dataclasses import replace
from pathlib import Path

from rlconform.protocol.settings import ACTOR
from rlconform.rules.run.runs import Run
from rlconform.rules.shared.checkpoints import compiled_layers, doubled_prefix, update
from rlconform.rules.shared.offered import default_trainer
from rlconform.rules.update.experiment import Experiment, Setup
from rlconform.testing import Backend, Oracle, Workspace, agrees, cases, require, rule
from rlconform.testing.tolerances import GRADIENT

RENAMED = {"doubled-prefix": ("qwen3_5", doubled_prefix), "compiled": ("llama", compiled_layers)}


def attention_dropout(folder: Path) -> None:
    update(folder / "config.json", attention_dropout=0.5)


def _same_gradient(seen: list[float], right: list[float]) -> bool:
    scaled = [[value / right[0] for value in side] for side in (seen, right)]
    return agrees(scaled[0], scaled[1], GRADIENT["float32"])


@rule("update.loaded-weights", level="should", source="The names in the checkpoint's own header")
@cases(entrypoint=default_trainer, names=RENAMED, tier="full")
def loaded_weights(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str, names: str) -> None:
    """A checkpoint whose tensors have other names than the model's is refused, or read as it was meant.

    transformers fills what it does not find with random numbers, and only logs that.
    """
    model_type, edit = RENAMED[names]
    sound = Experiment(backend, oracle, files, Setup(entrypoint=entrypoint, model_type=model_type, split="whole"))
    renamed = replace(sound.request(), model=files.checkpoint(model_type, edit))
    reply = backend.attempt(renamed, control=sound.request(), cause="weight|tensor|missing")
    loaded = reply.refusal or _same_gradient(reply.answer["gradient"], sound.observe()["gradient"])
    require(loaded, "it trains weights that are not the checkpoint's", expected="a refusal", observed="an update")


@rule("update.no-dropout", level="should", source="PPO's ratio is 1 for the policy that sampled")
@cases(entrypoint=default_trainer, tier="full")
def no_dropout(backend: Backend, oracle: Oracle, files: Workspace, entrypoint: str) -> None:
    """A checkpoint whose config has dropout gets the same policy gradient as one without.

    Samples and old log-probabilities have no dropout. With it, the first ratio is noise, and clipping starts at once.
    """
    sound = Experiment(backend, oracle, files, Setup(entrypoint=entrypoint, split="whole"))
    seen = backend.call(replace(sound.request(), model=files.checkpoint("llama", attention_dropout)))
    same = _same_gradient(seen["gradient"], sound.observe()["gradient"])
    require(same, "the update has dropout", expected="the gradient without it", observed="another")


@rule("run.kept-updates", level="should", source="bfloat16 has 8 bits of precision")
@cases(entrypoint=default_trainer, tier="full")
def kept_updates(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """With the weights in bfloat16 and a rate of 1e-6, a step moves them as far as in float32, or is refused.

    A weight of 0.02 changes only by 6e-5 or more, and any smaller update is rounded away.
    """
    optim = {f"{ACTOR}.optim.lr": 1e-6, f"{ACTOR}.optim.lr_warmup_steps": 0, "trainer.save_freq": -1}
    wide = Run(backend, files, entrypoint, **optim)
    narrow = Run(backend, files, entrypoint, **optim, **{f"{ACTOR}.fsdp_config.model_dtype": "bfloat16"})
    if not narrow.attempt("bfloat16|bf16|dtype").refusal:
        seen, right = (run.all_steps()[0]["actor"][0]["move"] for run in (narrow, wide))
        require(seen > right / 2, "most of an update is rounded away", expected="float32's move", observed="under half")
