"""Whether a target can be judged: its software, its device, and a trial of each area."""

from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlconform.engine.client import Client
from rlconform.engine.reach import STEP, not_judged
from rlconform.engine.selection import all_cases
from rlconform.engine.session import Session, open_session
from rlconform.errors import BackendError, NothingJudged
from rlconform.protocol import offers
from rlconform.reports.schema import Entry
from rlconform.reports.terminal import Terminal
from rlconform.testing.catalog import Case
from rlconform.testing.options import Options
from rlconform.testing.tolerances import FLOAT32


class Examiner(Client):
    def greeting(self) -> dict[str, Any]:
        return super().greeting() | {"device": self.options.device, "examine": True}

    def ask(self, question: str) -> Any:
        try:
            self.describe()
            answer, _ = self.exchange(f"examination.{question}", {"device": self.options.device})
        except (BackendError, NothingJudged) as error:
            raise NothingJudged(f"{self.options.python} cannot tell its {question}: {error}") from None
        if "result" not in answer:
            raise NothingJudged(answer.get("unsupported") or answer["error"])
        return answer["result"]


def examine(options: Options, terminal: Terminal) -> None:
    """Raises `NothingJudged`, with the fix, after printing all that was found out until then."""
    with TemporaryDirectory(prefix="rlconform-") as folder, closing(Examiner(options, Path(folder))) as examiner:
        terminal.facts(_software(examiner))
        terminal.facts(_device(examiner))
    with open_session(options) as session:
        stack = session.client.describe()
        place = f", from {stack['path']}" if "path" in stack else ""
        terminal.facts([("stack", f"{stack['name']} {stack.get('version', '')}".strip() + place)])
        if trainers := stack.get("trainers"):
            terminal.facts([("warning", offers.not_judged(trainers))])
        terminal.facts(_capabilities(stack.get("capabilities", {})))
        terminal.line()
        for area, cases in groupby(all_cases(session.scope), lambda case: case.rule.area):
            terminal.area_trial(area, _try_each_rule(session, list(cases)))
        steps = session.run([case for case in all_cases(session.scope) if case.rule.id == STEP])
    if stuck := not_judged(options, [], steps):
        raise NothingJudged(stuck[0])


def _software(examiner: Examiner) -> Iterator[tuple[str, str]]:
    found = examiner.ask("software")
    yield "python", found["python"]
    yield "libraries", ", ".join(f"{name} {version}" for name, version in found["libraries"].items()) or "no torch"
    yield from ((label, found[label.lower()]) for label in ("driver", "CANN") if label.lower() in found)
    yield from (("warning", warning) for warning in found["warnings"])


def _device(examiner: Examiner) -> Iterator[tuple[str, str]]:
    if examiner.options.device == "cpu":
        yield "device", "cpu. Kernels and accelerators are hidden, unless --device names one."
        return
    found = examiner.ask("devices")
    names = ", ".join(f"{len(list(alike))} × {name}" for name, alike in groupby(found["names"]))
    yield "devices", f"{names} ({found['visible']})" if found["visible"] else names
    yield from (("warning", warning) for warning in found["warnings"])
    errors = examiner.ask("arithmetic")
    for key, name in (("matmul", "product"), ("conv", "convolution")):
        error, by_default = errors["full"][key], errors["default"][key]
        note = f", and by {by_default:.0e} at the device's default precision" if by_default > FLOAT32.relative else ""
        yield name, f"off the CPU's by {error:.0e}{note}"
        if not error <= FLOAT32.relative:
            raise NothingJudged(
                f"a float32 {name} is off by {error:.0e} with TF32 and HF32 turned off, where {FLOAT32.relative:.0e} "
                "is allowed. Look for a variable or a site hook that forces reduced precision, and then at the driver."
            )


def _capabilities(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in found.items():
        if not isinstance(value, bool):
            yield name, ", ".join(f"{key} ({value[key]})" for key in value) if isinstance(value, dict) else str(value)
    for label, wanted in (("has", True), ("lacks", False)):
        if names := [name.replace("_", " ") for name, value in found.items() if value is wanted]:
            yield label, ", ".join(names)


def _try_each_rule(session: Session, cases: list[Case]) -> list[Entry]:
    """For each rule of the quick tier, its first case that applies to the stack. An area without any gets one rule."""
    quick = [case for case in cases if case.tier == "quick"]
    chosen = quick or [case for case in cases if case.rule is cases[0].rule]
    waiting = {rule_id: list(group) for rule_id, group in groupby(chosen, lambda case: case.rule.id)}
    results: dict[str, Entry] = {}
    while waiting:
        trial = [group.pop(0) for group in waiting.values()]
        results |= {entry["rule"]: entry for entry in session.run(trial)}
        waiting = {key: left for key, left in waiting.items() if left and results[key].get("cause") == "not-applicable"}
    return list(results.values())
