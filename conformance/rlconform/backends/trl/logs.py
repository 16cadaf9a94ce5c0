"""What a trainer logs, under the protocol's names."""

from typing import Any

from rlconform.backends.watch import Watch

METRICS = {
    "rewards/score/mean": "critic/score/mean",
    "entropy": "actor/entropy",
    "kl": "actor/kl_loss",
    "grad_norm": "actor/grad_norm",
    "clip_ratio/region_mean": "actor/pg_clipfrac",
    "eval_loss": "val/loss",
}
LENGTHS = {f"completions/{of}_length": f"response_length/{of}" for of in ("mean", "min", "max")}


def logger_for(watch: Watch, updates: int, has_tools: bool = False) -> Any:
    """A callback. A step has so many `updates`. TRL's lengths leave out the output of tools."""
    from transformers import TrainerCallback

    class Logger(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
            step, within = divmod(state.global_step, updates)
            logged.update({name: logs[key] for key, name in names.items() if key in logs})
            if logged and not within:
                watch.log(step, dict(logged))
                logged.clear()
            watch.metrics |= {key: value for key, value in logs.items() if not key.startswith("eval_")}

        def on_evaluate(self, *_: Any, metrics: Any, **__: Any) -> None:
            watch.metrics |= metrics  # The best model is chosen by these.

    logged, names = dict[str, float](), METRICS if has_tools else METRICS | LENGTHS
    return Logger()
