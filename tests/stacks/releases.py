"""The released stacks that have a shipped list. `python releases.py [NAME ...]` writes those lists anew."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import differences
from faults import FAULTS

from rlconform.engine import known
from rlconform.engine.accepting import accepted
from rlconform.findings.faults import described
from rlconform.resources import SHIPPED_LISTS

VERL = ("verl-0.7.1", "verl-0.8.0", "verl-0.9.0", "verl-0.9.1")
# These run under transformers 4, and have no list.
OLDER_VERL = (
    "verl-0.1",
    "verl-0.2.0.post2",
    "verl-0.3.0.post1",
    "verl-0.4.1",
    "verl-0.5.0",
    "verl-0.6.1",
    "verl-0.7.0",
)
OTHERS = ("trl-1.20", "openrlhf-0.11.2", "skyrl-0.5.0")
SUMMARIES = Path(__file__).with_name("summaries.json")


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


def flags(name):
    return ["--backend", name.split("-")[0], "--source", str(source(name))]


def fault_of(name, case):
    for fault in sorted(FAULTS.values(), key=lambda fault: not fault.raises):
        if (
            name.startswith(fault.stack)
            and re.match(fault.pattern, case["id"])
            and re.search(fault.raises, case["reason"])
        ):
            return fault
    return None


def listed_faults(name):
    """Each that a shipped list has, with the ids of its cases."""
    names, found = {fault.title: fault.name for fault in described(name.partition("-")[0]).values()}, {}
    for case_id, deviation in known.load(name).deviations.items():
        found.setdefault(names[deviation.reason], []).append(case_id)
    return found


def reproduced(name, faults):
    """Those of `faults` that a direct call shows."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {"PYTHONPATH": str(source(name)), "HF_DATASETS_CACHE": folder, "HF_MODULES_CACHE": folder}
        environment |= {"RAY_ENABLE_AUTO_CONNECT": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if name in OLDER_VERL:
            environment["PYTHONPATH"] += os.pathsep + transformers_4()["PYTHONPATH"]
        command = [sys.executable, Path(__file__).with_name("faults.py").absolute(), *faults]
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


def write_list(name, report):
    """Only for failures that a reproduction stands behind."""
    failed = [case for case in report["cases"] if case["outcome"] == "failed"]
    unexplained = [
        case["id"]
        for case in report["cases"]
        if case["outcome"] == "error" or (case in failed and not fault_of(name, case))
    ]
    assert not unexplained, f"{name}: reproduce these directly, in faults.py: {unexplained}"
    names = list(dict.fromkeys(fault_of(name, case).__name__ for case in failed))
    absent = set(names) - set(reproduced(name, names))
    assert not absent, f"{name}: a direct call does not show {absent}"
    faults = described(name.partition("-")[0])
    for case in failed:
        case["known"] = faults[fault_of(name, case).__name__].title
    (SHIPPED_LISTS / f"{name}.toml").write_text(accepted(report), encoding="utf-8")

    summaries = json.loads(SUMMARIES.read_text()) if SUMMARIES.exists() else {}
    summaries[name] = {}
    for case in report["cases"]:
        counts = summaries[name].setdefault(
            case["rule"].partition(".")[0], dict.fromkeys(("passed", "failed", "unsupported"), 0)
        )
        counts[case["outcome"]] += 1
    SUMMARIES.write_text(re.sub(r"\n {3,}|\n  (?=\})", " ", json.dumps(summaries, indent=1)) + "\n")


if __name__ == "__main__":
    for release in sys.argv[1:] or VERL:
        report = source(release).with_name(f"{release}.json")  # It stays, for a look at what is not explained.
        command = [sys.executable, "-m", "rlconform", "run", *flags(release), "--tier", "full", "--json", report]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        write_list(release, json.loads(report.read_bytes()))
        if release in (VERL[-1], *OTHERS):
            differences.record(release, source(release))
