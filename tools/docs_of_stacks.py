"""The pages of the manual that come from the recorded runs on released stacks."""

import importlib
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from rlconform.engine.known import outcomes_of
from rlconform.findings.faults import Fault, Reach, faults_of
from rlconform.protocol.conventions import USUAL, Conventions
from rlconform.protocol.shapes import hints
from rlconform.resources import FAULTS
from rlconform.rules import AREAS
from rlconform.stacks import RELEASES, STACKS
from rlconform.testing.catalog import Harm

HARMS, REACHES = get_args(Harm), get_args(Reach)
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "stacks"))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def descriptions() -> Iterator[tuple[Path, str]]:
    confirmed = importlib.import_module("faults").FAULTS
    for stack in STACKS:
        own = {name: fault.description for name, fault in confirmed.items() if fault.stack == stack}
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(own[name])}" for name in sorted(own))
        yield FAULTS / f"{stack}.json", f"{{\n{lines}\n}}\n"


def faults() -> Iterator[str]:
    confirmed = importlib.import_module("faults").FAULTS
    yield "# How released stacks fare"
    yield (
        "A fault **ruins** a run, **biases** what it learns, or **misleads** those who read of it. Each links to its "
        "record, which has its effect, a workaround and a direct call that shows it. To make that call, in an "
        "environment that has the stack: `python tests/stacks/reproduce.py NAME`. `nox -s releases` measures this on "
        "a CPU, and `nox -s docs` writes this page."
    )

    def row(fault: Fault) -> list[str]:
        code = confirmed[fault.name].is_present.__code__
        link = f"../{Path(code.co_filename).relative_to(ROOT)}#L{code.co_firstlineno}"
        rules = [f"`{rule}`" for rule in dict.fromkeys(case.partition("/")[0] for case in fault.observed)]
        rules[3:] = [f"and {len(rules) - 3} more"] if len(rules) > 4 else rules[3:]
        return [f"[{fault.title}]({link})", fault.harm, ", ".join(sorted(fault.releases)), ", ".join(rules)]

    for stack in STACKS.values():
        yield f"## The faults of {stack.title}"
        ranked = sorted(faults_of(stack.name).values(), key=lambda f: (HARMS.index(f.harm), REACHES.index(f.reach)))
        yield table(["Fault", "Harm", "In", "Shown by"], map(row, ranked))
    yield "## Cases"
    yield "The full tier, as passed / failed / unsupported. One fault can fail many cases, `should` ones too."
    yield "The real engines' full tier was run on verl 0.9.1, and their quick cases on 0.8.0."
    counts = [Counter((case.partition(".")[0], how) for case, how in outcomes_of(name).items()) for name in RELEASES]

    def cell(count: Counter[tuple[str, str]], area: str) -> str:
        numbers = [count[area, outcome] for outcome in ("passed", "failed", "unsupported")]
        return " / ".join(map(str, numbers)) if any(numbers) else "no cases"

    verdicts = (sum(number for (_, how), number in count.items() if how != "unsupported") for count in counts)
    rows = [[area, *(cell(count, area) for count in counts)] for area in AREAS if area != "sweep"]
    yield table(["area", *RELEASES], [*rows, ["**verdicts**", *(f"**{count:,}**" for count in verdicts)]])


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
    measured = json.loads(inputs.RECORDED.read_bytes())
    recorded = [stack.releases[-1] for stack in STACKS.values()]
    stacks = {stack.title: measured[stack.releases[-1]] for stack in STACKS.values()}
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
