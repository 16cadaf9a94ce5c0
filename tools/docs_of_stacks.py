"""The pages of the manual that come from the recorded runs on released stacks."""

import ast
import importlib
import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from rlconform.findings.faults import described
from rlconform.protocol.conventions import USUAL, Conventions
from rlconform.protocol.shapes import hints
from rlconform.rules import AREAS

STACKS = Path(__file__).parents[1] / "tests" / "stacks"
NAMES = {"verl": "verl", "trl": "TRL", "openrlhf": "OpenRLHF", "skyrl": "SkyRL"}
sys.path.insert(0, str(STACKS))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _by_release(file: str) -> dict[str, Any]:
    recorded = json.loads((STACKS / file).read_bytes())
    return dict(sorted(recorded.items(), key=lambda item: (list(NAMES).index(item[0].partition("-")[0]), item[0])))


def faults() -> Iterator[str]:
    summaries = _by_release("summaries.json")
    yield "# How released stacks fare"
    yield (
        "Each fault links to a direct call that shows it, and the worst of a stack come first. `nox -s releases` "
        "measures this on a CPU, and `nox -s docs` writes this page."
    )
    listed = {name: importlib.import_module("releases").listed_faults(name) for name in summaries}
    for stack, heading in NAMES.items():
        yield f"## The faults of {heading}"
        rows = []
        for fault in described(stack).values():
            where = [name for name in summaries if fault.name in listed[name]]
            rules = dict.fromkeys(case.partition("/")[0] for name in where for case in listed[name][fault.name])
            shown_by = [f"`{rule}`" for rule in rules]
            shown_by[3:] = [f"and {len(rules) - 3} more"] if len(rules) > 4 else shown_by[3:]
            versions = ", ".join(name.partition("-")[2] for name in where)
            rows.append([f"[{fault.title}](reproductions.md#{fault.name})", versions, ", ".join(shown_by)])
        yield table(["Fault", "In", "Shown by"], rows)
    yield "## Cases"
    yield "The full tier, as passed / failed / unsupported. One fault can fail many cases, `should` ones too."
    counts = [
        [area, *(" / ".join(map(str, summary.get(area, {}).values())) or "no cases" for summary in summaries.values())]
        for area in AREAS
    ]
    verdicts = (sum(area["passed"] + area["failed"] for area in summary.values()) for summary in summaries.values())
    yield table(["area", *summaries], [*counts, ["**verdicts**", *(f"**{count:,}**" for count in verdicts)]])


def _settings(settings: dict[str, Any]) -> str:
    def shown(key: str, value: Any, default: Any) -> str:
        short = key.removeprefix("actor_rollout_ref.").removeprefix("trainer.algorithm.")
        return f"`{short}={value}`" + ("" if default is None else f" (default `{default}`)")

    return ", ".join(shown(key, **setting) for key, setting in settings.items()) or "its defaults"


def _side_by_side(stacks: dict[str, Any], kind: str, columns: list[str]) -> str:
    """The names that several stacks have. A number that is not the first stack's is bold."""
    rows = []
    for name in next(iter(stacks.values()))[kind]:
        entries = {stack: found[kind][name] for stack, found in stacks.items() if name in found[kind]}
        usual = next(iter(entries.values()))["values"]
        for stack, entry in entries.items() if len(entries) > 1 else ():
            pairs = zip(entry["values"], usual, strict=True)
            numbers = [f"{value:g}" if value == first else f"**{value:g}**" for value, first in pairs]
            settings = [_settings(entry["settings"])] if "settings" in entry else []
            rows.append([f"`{name}`", stack, *numbers, *settings])
    return table(["Name", "Stack", *columns], rows)


def differences() -> Iterator[str]:
    inputs = importlib.import_module("differences")
    recorded = _by_release("differences.json")
    stacks = {NAMES[release.partition("-")[0]]: found for release, found in recorded.items()}
    yield "# How the stacks differ"
    yield (
        "For a job that learns in one stack and stays flat in another. First give both the settings below, since "
        "their defaults are different algorithms. A bold number is a difference from verl that remains with those "
        f"settings. All are measured on {', '.join(recorded)} by `nox -s releases`, and `nox -s docs` writes this "
        "page. These are sound choices: the faults are in [faults.md](faults.md)."
    )
    yield "## Estimators"
    yield (
        "Two responses of two tokens each, of which one has a reward of 0. The number is the other's advantage at its "
        "first token. SkyRL's keys are under `trainer.algorithm`."
    )
    yield _side_by_side(stacks, "estimators", [*(f"Reward {reward:g}" for reward in inputs.REWARDS), "Settings"])
    yield "## Policy losses"
    yield (
        "One token, with an advantage A and a ratio r to the old policy, and clips at 0.2 and 3. The number is the "
        "slope of the objective in its log-probability, so that 0 is a clipped token."
    )
    yield _side_by_side(stacks, "losses", [*(f"A={a:g}, r={r:g}" for a, r in inputs.TOKENS), "Settings"])
    yield "## Means over tokens"
    yield "With these settings the `vanilla` losses agree, and the dual clip above is among them."
    for found in stacks.values():
        found["modes"] = {mode: {**entry, "values": []} for mode, entry in found["modes"].items()}
    yield _side_by_side(stacks, "modes", ["Settings"])
    yield "## KL estimators"
    yield "By the log of the policy's probability over the reference's."
    yield _side_by_side(stacks, "kl", [f"{value:g}" for value in inputs.LOG_RATIOS])
    yield "## Conventions"
    yield (
        "Each [adapter](adapters.md#conventions) declares these, and the rules hold its stack to them. A blank is the "
        "usual choice, or a feature that the stack lacks or that its adapter does not reach."
    )

    def row(name: str, usual: Any) -> list[str]:
        own = [found["conventions"][name] for found in list(stacks.values())[1:]]
        cells = [f"`{json.dumps(value)}`" if value != usual else "" for value in own]
        return [f"`{name}`", get_args(hints(Conventions)[name])[1], f"`{json.dumps(usual)}`", *cells]

    yield table(
        ["Convention", "Meaning", "Usual, as in verl", *list(stacks)[1:]], (row(*item) for item in USUAL.items())
    )


def reproductions() -> Iterator[str]:
    functions = importlib.import_module("faults").FAULTS
    yield "# Reproductions"
    yield (
        "Each function calls a stack without rlconform, and returns true on the releases that [faults.md](faults.md) "
        "names. Their helpers are beside them in [tests/stacks](../tests/stacks). To run one, in an environment that "
        "has the stack: `python tests/stacks/faults.py NAME`. `nox -s docs` writes this page."
    )
    for fault in (fault for stack in NAMES for fault in described(stack).values()):
        source = inspect.getsource(functions[fault.name])
        function = ast.parse(source).body[0]
        assert isinstance(function, ast.FunctionDef)
        body = [line[4:] for line in source.splitlines()[function.body[0].end_lineno :]]
        yield f"## {fault.name}"
        yield f"{' '.join(functions[fault.name].__doc__.split())} {fault.effect} {fault.workaround}".strip()
        yield "\n".join(["```python", *body, "```"])
