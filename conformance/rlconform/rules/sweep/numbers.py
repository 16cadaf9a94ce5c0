"""The numbers of a generated job that another version of the stack should give too."""

import math
import re

from rlconform.laws.update import NO_GRADIENT
from rlconform.protocol.record import Record

Numbers = dict[str, float]
GRADIENT, MOVE = "gradient", "move of the weights"
OF_THE_MACHINE = re.compile(r"tim(e|ing)|perf/|mfu|memory|second|flos|throughput|latency|_s(ec)?(/|$)")
RELATIVE, ABSOLUTE = 0.01, 1e-5  # Adam turns rounding in a small gradient into a larger move.


def numbers_of(record: Record) -> Numbers:
    """In the order in which one leads to the next. They end where rounding may decide what follows."""
    settings, numbers = record.get("settings", {}), Numbers()
    for step in record["steps"] if settings.get("dtype", "float32") == "float32" else ():
        at, is_noise = f"at step {step['number']}", False
        for count, update in enumerate(step.get("updates", ()), 1):
            which = f"{at}, update {count}" if count > 1 else at
            numbers[f"{GRADIENT} {which}"] = update.get("gradient", 0.0)
            if not (is_noise := is_noise or 0 < update.get("gradient", 0.0) < NO_GRADIENT):
                numbers[f"{MOVE} {which}"] = update.get("move", 0.0)
        metrics = step.get("metrics", {})
        numbers |= {f"{name} {at}": metrics[name] for name in sorted(metrics) if not OF_THE_MACHINE.search(name)}
        if is_noise or settings.get("real_sampler"):
            break
    return numbers


def differing(numbers: Numbers, others: Numbers) -> list[str]:
    """The names of those that `others` lack, or have otherwise."""

    def is_same(one: float, other: float) -> bool:
        return repr(one) == repr(other) or math.isclose(one, other, rel_tol=RELATIVE, abs_tol=ABSOLUTE)

    return [name for name, value in numbers.items() if name not in others or not is_same(value, others[name])]
