"""The released stacks that have a shipped list.

`python releases.py NAME...` writes those lists anew. `python releases.py NAME REPORT.json` adds to one what a run on
a GPU, under other libraries or of a sweep showed besides.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import differences
import yaml
from faults import FAULTS

from rlconform.engine.known import outcomes_of
from rlconform.engine.selection import all_cases
from rlconform.engine.session import open_session
from rlconform.findings.faults import Fault, release
from rlconform.reports.observations import observation
from rlconform.reports.schema import entry_of
from rlconform.resources import FAULTS as SHIPPED
from rlconform.rules.sweep.choices import GENERATED
from rlconform.stacks import STACKS
from rlconform.standins.vllm import OFFLINE
from rlconform.testing.options import Options

VERL = STACKS["verl"].releases
OLDER_VERL = [f"verl-{version}" for version in STACKS["verl"].older]
OWN_ENGINES = {"verl-0.8.0": ["vllm==0.20.2", "megatron-core==0.16.1", "mbridge==0.15.1", "transformers==5.3.0"]}
SWEPT = (VERL[-1], STACKS["trl"].releases[-1])
ON_ENGINES = {VERL[-1]: "full", "verl-0.8.0": "quick"}  # The lists that have the real engines' cases, and their tier.


def installed(name, *requirements):
    """A folder that holds those packages alone. Their dependencies are this environment's."""
    folder = Path(sys.prefix, "releases", name)
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*pip, *requirements], check=True)
    return folder


def source(name):
    stack, version = name.split("-")
    return installed(name, f"{stack}=={version}" + (".*" if stack == "trl" else ""))


def transformers_4():
    """The variables under which this environment has it."""
    return {"PYTHONPATH": str(installed("transformers-4", "-r", Path(__file__).with_name("transformers4.txt")))}


def engines_of(name):
    """The variables under which this environment has the engines of that release's own image."""
    return {"PYTHONPATH": str(installed(f"engines-of-{name}", *OWN_ENGINES[name]))} if name in OWN_ENGINES else {}


def flags(name):
    return ["--backend", name.split("-")[0], "--source", str(source(name))]


def fault_of(name, case, libraries=None):
    """Of several that match, one that names an exception, and then the one whose pattern takes most of the id."""
    ranks = {
        key: (bool(fault.raises), found.end(), bool(fault.only))
        for key, fault in FAULTS.items()
        if name.startswith(fault.only or fault.stack)
        and (found := re.match(fault.cases, case["id"]))
        and re.search(fault.raises, case["reason"])
        and Fault(name=key, **fault.description).can_occur_in({"libraries": libraries or {}})
    }
    return max(ranks, key=ranks.get, default=None)


def listed_faults(name):
    return list(release(name)["observed"])


def reproduced(name, faults):
    """Those of `faults` that a direct call shows."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(source(name)), os.environ.get("PYTHONPATH")]))
        environment = {"PYTHONPATH": path, "HF_DATASETS_CACHE": folder, "HF_MODULES_CACHE": folder}
        environment |= {"RAY_ENABLE_AUTO_CONNECT": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= OFFLINE | {"TORCHDYNAMO_DISABLE": "1"}
        if name in OWN_ENGINES and all(FAULTS[fault].engine for fault in faults):
            environment["PYTHONPATH"] += os.pathsep + engines_of(name)["PYTHONPATH"]
        if name in OLDER_VERL:
            environment["PYTHONPATH"] += os.pathsep + transformers_4()["PYTHONPATH"]
        command = [sys.executable, Path(__file__).with_name("reproduce.py").absolute(), *faults]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def require_reproduced(name, faults):
    kinds = ([fault for fault in sorted(faults) if bool(FAULTS[fault].engine) == kind] for kind in (False, True))
    absent = faults - {fault for alike in kinds if alike for fault in reproduced(name, alike)}
    assert not absent, f"{name}: a direct call does not show {absent}"


def globs_of(ids, others):
    """Few patterns that match all of `ids` and none of `others`. Each is of what follows the rule in an id."""
    if not others:
        return ["*"]
    wide = {f"*/{value}{end}" for case in ids for value in case.split("/")[1:] for end in ("", "/*")}
    candidates = [glob for glob in sorted(wide) if not any(fnmatchcase(case, glob) for case in others)] + sorted(ids)
    globs, left = [], set(ids)
    while left:
        globs.append(max(candidates, key=lambda glob: sum(fnmatchcase(case, glob) for case in left)))
        left = {case for case in left if not fnmatchcase(case, globs[-1])}
    return globs


def write_release(name, offers, observed, cases):
    """`cases` have an id, a rule and an outcome."""
    unjudged, judged = defaultdict(list), defaultdict(list)
    for case in cases:
        (unjudged if case["outcome"] == "unsupported" else judged)[case["rule"]].append(case["id"][len(case["rule"]) :])
    globs = {rule: globs_of(ids, judged[rule]) for rule, ids in unjudged.items()}
    elsewhere = release(name)["elsewhere"] if (SHIPPED / f"{name}.json").exists() else {}
    write(name, offers, observed, elsewhere, globs)


def write(name, offers, observed, elsewhere, unjudged):
    def lines(mapping, indent):
        return ",\n".join(f"{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())

    def faults(table):
        return ",\n".join(f'  "{fault}": {{\n{lines(seen, "   ")}\n  }}' for fault, seen in sorted(table.items()))

    parts = {"offers": lines(offers, "  "), "observed": faults(observed), "unjudged": lines(unjudged, "  ")}
    parts |= {"elsewhere": faults(elsewhere)} if elsewhere else {}
    text = ",\n".join(f' "{key}": {{\n{part}\n }}' for key, part in parts.items())
    (SHIPPED / f"{name}.json").write_text(f"{{\n{text}\n}}\n", encoding="utf-8")


def record(name, report):
    """Only failures that a reproduction stands behind."""
    observed = defaultdict(dict)
    for case in report["cases"]:
        assert case["outcome"] != "error", f"{name}: {case['id']}: {case['reason']}"
        if case["outcome"] == "failed":
            observed[fault_of(name, case)][case["id"]] = observation(case)
    assert None not in observed, f"{name}: reproduce these directly, in tests/stacks/faults: {list(observed[None])}"
    require_reproduced(name, set(observed))
    stack = STACKS[name.partition("-")[0]]
    with open_session(Options(backend=stack.name, source=str(source(name))), start_oracles=False) as session:
        run = {case["id"] for case in report["cases"]}
        left_out = [case for case in all_cases(session.scope) if case.rule.engines and case.id not in run]
        cases = [*report["cases"], *(entry_of(case) | {"outcome": "unsupported"} for case in left_out)]
        offers = {key: value for key, value in session.backend.offers.items() if key != "installed"}
        write_release(name, offers, observed, cases)
        if name == stack.releases[-1]:
            differences.record(name, session.backend)
    assert outcomes_of(name) == {case["id"]: case["outcome"] for case in cases}


def record_elsewhere(name, report):
    """Run it where the report was made, with `--known NAME`. A failure that no record's pattern takes stays new."""
    seen, failed = release(name), [case for case in report["cases"] if case["outcome"] == "failed"]
    found = {case["id"]: fault for case in failed if (fault := fault_of(name, case, report["backend"]["libraries"]))}
    require_reproduced(name, set(found.values()))
    for case in (case for case in failed if case["id"] in found):
        seen["elsewhere"].setdefault(found[case["id"]], {})[case["id"]] = observation(case)
    write(name, **seen)


def record_sweep(name, report):
    """Each `must` needs a reproduction. A `should` is left out unless it shows a confirmed fault."""
    seen = release(name)
    failed = [case for case in report["cases"] if case["rule"] == GENERATED and case["outcome"] == "failed"]
    unexplained = [case["id"] for case in failed if case["level"] == "must" and not fault_of(name, case)]
    assert not unexplained, f"{name}: reproduce these directly, in tests/stacks/faults: {unexplained}"
    found = [(fault, case) for case in failed if (fault := fault_of(name, case))]
    require_reproduced(name, {fault for fault, _ in found})
    for fault, case in found:
        seen["observed"].setdefault(fault, {})[case["id"]] = observation(case)
    write(name, **seen)


def flat(config, above=""):
    for key, value in config.items():
        yield from flat(value, f"{above}{key}.") if isinstance(value, dict) else [(f"{above}{key}", value)]


def write_defaults():
    """For `audit`. The keys of a training engine tell no releases apart."""
    configs = {}
    for name in VERL:
        files = (source(name) / f"verl/trainer/config/_generated_ppo_{n}trainer.yaml" for n in ("", "megatron_"))
        fsdp, megatron = (dict(flat(yaml.safe_load(file.read_bytes()))) for file in files)
        configs[name.partition("-")[2]] = megatron | fsdp, fsdp.keys() & megatron.keys()
    triggers = {
        key for fault in FAULTS.values() if fault.stack == "verl" for key in fault.description.get("trigger", ())
    }
    shared = set.intersection(*(set(config) for config, _ in configs.values()))
    kept = {
        version: {
            key: value
            for key, value in sorted(config.items())
            if key in triggers or (key in common - shared and value is not None and "${" not in str(value))
        }
        for version, (config, common) in configs.items()
    }
    lines = ",\n".join(f" {json.dumps(version)}: {json.dumps(config)}" for version, config in kept.items())
    (SHIPPED / "verl-defaults.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def judged(name, *selection, **environment):
    """The report stays, for a look at what is not explained."""
    report = source(name).with_name(f"{name}{selection[0]}.json")
    command = [sys.executable, "-m", "rlconform", "run", *flags(name), *selection, "--fresh", "--json", report]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | environment, check=False)
    return json.loads(report.read_bytes())


if __name__ == "__main__" and sys.argv[-1].endswith(".json"):
    given = json.loads(Path(sys.argv[2]).read_bytes())
    (record_sweep if any(case["rule"] == GENERATED for case in given["cases"]) else record_elsewhere)(
        sys.argv[1], given
    )
elif __name__ == "__main__":
    for name in sys.argv[1:]:
        report = judged(name, "--skip=vllm", "--skip=megatron", "--tier=full")
        if name in ON_ENGINES:
            report["cases"] += judged(
                name, "--engine=vllm", "--engine=megatron", f"--tier={ON_ENGINES[name]}", **engines_of(name)
            )["cases"]
        record(name, report)
        if name in SWEPT:
            record_sweep(name, judged(name, "--tier=sweep", "--rule=sweep"))
    if VERL[-1] in sys.argv:
        write_defaults()
