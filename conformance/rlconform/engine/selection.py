"""Which rules and cases a run takes."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from rlconform.errors import NothingJudged, UsageError
from rlconform.protocol.engines import ENGINES
from rlconform.rules import all_rules, import_ours
from rlconform.rules.sweep.choices import GENERATED, Job
from rlconform.testing.catalog import RULES, Case, Rule, Scope
from rlconform.testing.laws import LAWS
from rlconform.testing.options import TIERS, Options


def load_rule_files(files: Iterable[str]) -> None:
    """Those of `--rules`."""
    import_ours()
    for file in files:
        if not Path(file).is_file() or not file.endswith(".py"):
            raise UsageError(f"--rules {file}: no such Python file.")
        _load_rule_file(Path(file).resolve())


@functools.cache
def _load_rule_file(file: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"rlconform_rules_{len(sys.modules)}", file)
    assert spec
    assert spec.loader
    count, module = len(RULES) + len(LAWS), importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f", line {lines[-1]}" if lines else ""
        raise UsageError(f"--rules {file}{where}: {type(error).__name__}: {error}") from error
    if len(RULES) + len(LAWS) == count:
        raise UsageError(
            f"--rules {file}: it defines no rule. Put `@rule` or `@law` from rlconform.testing on a function."
        )


def all_cases(scope: Scope) -> list[Case]:
    cases = []
    for rule in all_rules():
        try:
            cases += rule.cases(scope)
        except Exception as error:
            raise UsageError(f"the cases of {rule.id} cannot be listed: {type(error).__name__}: {error}") from error
    return cases


def generated_case(case_id: str) -> Case:
    """Its id says all that it is."""
    try:
        return Job.named(case_id).case
    except ValueError as error:
        raise UsageError(f"no case has the id {case_id!r}: {error}.") from None


def is_generated(case_id: str) -> bool:
    return case_id.startswith(f"{GENERATED}/")


def _areas() -> set[str]:
    return {rule.area for rule in all_rules()}


def nearest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, if one is near."""
    return "".join(f" Did you mean {name!r}?" for name in get_close_matches(wrong, list(valid), n=1))


def matching_rules(globs: Sequence[str]) -> list[Rule]:
    """The rules that any glob matches. An area's name alone stands for all of its rules."""
    rules, chosen = all_rules(), set()
    for glob in globs:
        matched = {rule.id for rule in rules if fnmatchcase(rule.id, glob) or rule.area == glob}
        if not matched:
            hint = nearest(glob, [*RULES, *(f"{rule.area}.*" for rule in rules)])
            raise UsageError(f"no rule matches {glob!r}.{hint} `rlconform rules` lists them.")
        chosen |= matched
    return [rule for rule in rules if rule.id in chosen]


def check_selection(options: Options) -> None:
    """Refuse what can be refused before the backend starts."""
    load_rule_files(options.rules)
    matching_rules(options.rule)
    for case_id in options.case:
        if (rule_id := case_id.partition("/")[0]) not in RULES:
            raise UsageError(f"no case has the id {case_id!r}: there is no such rule.{nearest(rule_id, RULES)}")
        if is_generated(case_id):
            generated_case(case_id)


def select_cases(scope: Scope) -> list[Case]:
    return [case for case in cases_before_skipping(scope) if not any(map(case.matches, scope.options.skip))]


def check_skips(scope: Scope) -> None:
    everything = all_cases(scope)
    for glob in scope.options.skip:
        if (
            not is_generated(glob)
            and not any(case.matches(glob) for case in everything)
            and not any(fnmatchcase(name, glob) for name in (*RULES, *_areas()))
        ):
            hint = nearest(glob, [*RULES, *_areas(), *(case.id for case in everything)])
            raise UsageError(f"--skip {glob}: no rule or case matches it.{hint}")


def cases_before_skipping(scope: Scope) -> list[Case]:
    """Those of the tier that `--rule` matches, and those that `--case` names, whatever their tier."""
    options = scope.options
    everything = all_cases(scope) + [generated_case(each) for each in dict.fromkeys(options.case) if is_generated(each)]
    ids = [case.id for case in everything]
    for case_id in options.case:
        if case_id not in ids:
            raise UsageError(f"no case has the id {case_id!r}.{nearest(case_id, ids)}")
    chosen = {rule.id for rule in matching_rules(options.rule or ([] if options.case else ["*"]))}
    selected = [
        case
        for case, case_id in zip(everything, ids, strict=True)
        if case_id in options.case
        or (
            case.rule.id in chosen
            and case.tier in TIERS[: TIERS.index(options.tier) + 1]
            and _suits_the_engines(case, scope)
        )
    ]
    for glob in options.rule if options.tier == "quick" else ():
        ids_of_glob = {rule.id for rule in matching_rules([glob])}
        if {case.tier for case in everything if case.rule.id in ids_of_glob} == {"full"} and not selected:
            raise NothingJudged(f"--rule {glob} has cases only in the full tier. Add --tier full.")
    if not (selected or options.sweeps) and chosen == {GENERATED}:
        raise NothingJudged(f"--rule {options.rule[0]} has only generated jobs. Add --tier sweep.")
    if options.rule or options.case or options.engine:
        return selected
    if own := [case for case in selected if case.own]:
        return own
    return [case for case in selected if not only_the_project(scope) or _goes_through_the_project(case, scope)]


def _suits_the_engines(case: Case, scope: Scope) -> bool:
    """Unless it is asked for, an engine is judged in the full tier, where it is installed."""
    options, needed = scope.options, set(case.rule.engines)
    at_hand = needed <= {*scope.offers.get("installed", ()), *options.engine}
    if options.engine:
        return at_hand and not needed.isdisjoint(options.engine)
    is_named = any(glob.partition(".")[0] == case.rule.area for glob in options.rule)
    return not needed or is_named or (at_hand and options.tier != "quick" and options.device != "sim")


def check_engines(scope: Scope) -> None:
    for name in scope.options.engine:
        if name not in scope.offers.get("engines", ()):
            raise NothingJudged(f"--engine {name}: the stack has no code for it that the adapter can reach.")
        if name not in scope.offers["installed"]:
            raise NothingJudged(f"--engine {name}: {ENGINES[name].absent_from(scope.options.python)}")


def only_the_project(scope: Scope) -> bool:
    """Without a base that tells them apart, the faults of verl's own functions would bury a project's."""
    options = scope.options
    return "entrypoint" in scope.offers and not (options.against or options.is_base or options.rule or options.case)


def _goes_through_the_project(case: Case, scope: Scope) -> bool:
    names = set(scope.offers.get("registered", ()))
    return "entrypoint" in case.params or case.rule.area == "update" or not names.isdisjoint(case.params.values())
