"""`device_gate.py DEVICE [PYTHON] [--no-strict] [FLAG ...]`: the accelerator gates of tox.ini.

It looks for the hardware before anything is installed, and is green only if the numeric cases were judged there.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "conformance"))

from rlconform.devices import machine  # noqa: E402

NUMERIC_AREAS = ("advantage", "loss", "update")
CANN_IMPORTS = ("attrs", "decorator", "pyyaml", "scipy", "setuptools")  # Its compiler of operators declares none.


def install(device: str, own_python: bool) -> None:
    """An interpreter that the caller names has its own torch."""
    requirements, advice = ["-e", str(ROOT) if own_python else f"{ROOT}[reference]"], ""
    if device == "npu" and not own_python:
        cann = machine.cann_version()
        if not machine.npu_requirements(cann):
            sys.exit(f"{machine.advice_for_cann(cann)} Or name an interpreter that has torch-npu, after `--`.")
        requirements += [*machine.npu_requirements(cann), *CANN_IMPORTS]
        advice = " A +cpu build of torch is on PyTorch's own index: name that in PIP_EXTRA_INDEX_URL."
    if subprocess.run([sys.executable, "-m", "pip", "install", "-q", *requirements], check=False).returncode:
        sys.exit(f"pip could not install {' '.join(requirements[1:])}.{advice}")


def outside_tox(python: str) -> str:
    """tox puts its own environment first on the path."""
    folders = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
    return shutil.which(python, path=os.pathsep.join(folders)) or python


def not_judged_on(device: str, cases: list[dict[str, Any]]) -> str:
    """Why the run says too little about the device, if it does."""
    numeric = [case for case in cases if case["rule"].partition(".")[0] in NUMERIC_AREAS]
    if kept_out := [case for case in numeric if case.get("cause") == "environment"]:
        return f"{len(kept_out)} numeric cases got no verdict, such as {kept_out[0]['id']}: {kept_out[0]['reason']!a}"
    if not numeric:
        return f"no case of {', '.join(NUMERIC_AREAS)} was selected"
    for area in sorted({case["rule"].partition(".")[0] for case in numeric}):
        judged = [case for case in numeric if case["rule"].startswith(f"{area}.") and case["outcome"] != "unsupported"]
        if not any(place.startswith(device) for case in judged for place in case.get("devices", ())):
            return f"no `{area}` case was judged with its tensors there"
    return ""


def main(device: str, *arguments: str) -> int:
    if absent := machine.missing(device):
        sys.exit(f"This gate needs {', and '.join(absent)}. It does not fall back on the CPU.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--python")
    parser.add_argument("--json")
    parser.add_argument("--no-strict", action="store_true")
    if arguments and not arguments[0].startswith("-"):
        arguments = ("--python", *arguments)
    given, flags = parser.parse_known_args(arguments)
    if given.python:
        flags += ["--python", outside_tox(given.python)]
    if not given.no_strict:
        flags.append("--strict")

    install(device, own_python=bool(given.python))
    with tempfile.TemporaryDirectory() as folder:
        report = Path(given.json or Path(folder, "report.json"))
        command = [sys.executable, "-m", "rlconform", "run", *flags, "--device", device, "--json", str(report)]
        if status := subprocess.run(command, check=False).returncode:
            return status
        if problem := not_judged_on(device, json.loads(report.read_bytes())["cases"]):
            sys.exit(f"The {device} gate is not passed: {problem}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
