"""The maintainers' chores. The gates are in tox.ini."""

import runpy
import shutil
from pathlib import Path

import nox

nox.options.sessions = []
nox.options.reuse_existing_virtualenvs = True

STACKS = runpy.run_path("conformance/rlconform/stacks.py")["STACKS"]  # nox's own environment lacks the package.
VERL = STACKS["verl"].requirements
PYTHONS = [nox.param(stack.python, name, id=name) for name, stack in STACKS.items()]


def _install(session: nox.Session, *more: str) -> None:
    session.install("-e", ".[reference]", *more)


def _install_engines(session: nox.Session) -> None:
    _install(session, "-r", "tests/stacks/engines.txt")
    session.install("--no-deps", "-r", "tests/stacks/engine-wheels.txt")


@nox.session
def fixtures(session: nox.Session) -> None:
    """Write the tiny checkpoints anew."""
    _install(session)
    session.run("python", "fixtures/generate.py")


@nox.session
def goldens(session: nox.Session) -> None:
    """Write every golden anew, where its oracle agrees. Starting from nothing leaves no orphan."""
    _install(session)
    shutil.rmtree("golden", ignore_errors=True)
    session.run("python", "tools/write_goldens.py")
    # Two cases that share a golden and disagree would both have been written, one over the other.
    session.run("rlconform", "run", "--strict")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the generated pages, and the shipped descriptions of the faults, anew."""
    session.install("-e", ".")
    session.run("python", "tools/generate_docs.py")


@nox.session
def curves(session: nox.Session) -> None:
    """Train on every toy task, and draw docs/curves.svg."""
    _install(session, "matplotlib")
    session.run("python", "tools/draw_curves.py")


@nox.session
@nox.parametrize("python,stack", PYTHONS)
def releases(session: nox.Session, stack: str) -> None:
    """Judge each release anew, and write its shipped list."""
    if stack == "verl":
        _install_engines(session)
    else:
        _install(session, *STACKS[stack].requirements)
    session.run("python", "tests/stacks/releases.py", *STACKS[stack].releases)


@nox.session
@nox.parametrize("python,stack", PYTHONS[1:])
def stacks(session: nox.Session, stack: str) -> None:
    """The full tier on a stack other than verl is as its list says, and faults that are planted in it are caught."""
    _install(session, *STACKS[stack].requirements)
    session.run("pytest", "tests/stacks/test_others.py", "-k", stack, *session.posargs)


@nox.session
def generations(session: nox.Session) -> None:
    """Each older release of verl gets verdicts under transformers 4, and no error."""
    _install(session, *VERL)
    session.run("pytest", "tests/stacks/test_generations.py", *session.posargs)


@nox.session
@nox.parametrize("release", ["transformers==5.10.*", "transformers"])
def transformers(session: nox.Session, release: str) -> None:
    """The reference passes the full tier on the oldest and the newest release."""
    _install(session, "--upgrade", release)
    session.run("rlconform", "run", "--strict", "--tier", "full")


@nox.session(python="3.10", venv_backend="venv")
def lowest(session: nox.Session) -> None:
    """The reference passes the quick tier, and trains on Ray, with the lowest release of all that we declare."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["reference"], *extras["ray"]]
    session.install("-e", ".", *(requirement.replace(">=", "==") for requirement in declared))
    session.run("rlconform", "run", "--strict")
    session.run("pytest", "reference/tests/test_cluster.py")


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutate the reference's maths, and let the rules judge."""
    _install(session)
    session.run("python", "tests/mutate_maths.py", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests for which CI has no time."""
    _install(session, *VERL, "build")
    session.run("pytest", "-m", "slow", "tests/suite", "tests/stacks/test_verl.py", "tests/stacks/test_projects.py")
    session.run("pytest", "-m", "slow", "reference")


@nox.session
def sweeps(session: nox.Session) -> None:
    """The reference passes its own sweep, and verl raises no alarm against itself or after harmless refactors."""
    _install(session, *VERL)
    session.run("rlconform", "run", "--fresh", "--tier", "sweep", "--rule", "sweep")
    session.run("pytest", "tests/stacks/test_planted.py", "-k", "sweep", *session.posargs)


@nox.session
def planted(session: nox.Session) -> None:
    """Plant faults and harmless refactors in a copy of verl, and bisect a history with one of the faults."""
    _install(session, *VERL)
    session.run("pytest", "tests/stacks/test_planted.py", "-k", "not sweep", *session.posargs)


@nox.session(python="3.12")
def engines(session: nox.Session) -> None:
    """Plant faults around the real engines, hold the fakes to them, drive an older pairing, and time them."""
    _install_engines(session)
    session.run("pytest", "tests/stacks/test_engines_in_depth.py", *session.posargs)
    session.run("python", "tests/benchmarks/suite.py", "engines")


@nox.session
def forks(session: nox.Session) -> None:
    """Judge each checkout in a folder against its base: `nox -s forks -- FOLDER`, with upstream in FOLDER/verl."""
    _install(session, *VERL)
    session.run("python", "tests/stacks/forks.py", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Time the estimators, the builder and the suite beside verl, and a run beside one on ten times the rows."""
    _install(session, *VERL)
    for name in ("advantages", "tokens", "suite", "dataset"):
        session.run("python", f"tests/benchmarks/{name}.py")
    session.run("python", "tests/benchmarks/suite.py", "sweep")


@nox.session
def step_benchmark(session: nox.Session) -> None:
    """Time a training step beside TRL: `nox -s step_benchmark -- ~/data/gsm8k/train.parquet`."""
    _install(session, "trl==1.20.*")
    session.run("python", "tests/benchmarks/step.py", *session.posargs, env={"HF_HUB_DISABLE_TELEMETRY": "1"})


@nox.session(python="3.12")
def audits(session: nox.Session) -> None:
    """Record verl under real Ray, and audit faulty and sound runs of SmolLM2 on vLLM. Time a long log."""
    _install_engines(session)
    session.run("pytest", "tests/stacks/test_real_runs.py", *session.posargs)
    session.run("python", "tests/benchmarks/long_log.py")
    session.run("python", "tests/benchmarks/audits.py", "--vllm", "--sound=5", "HuggingFaceTB/SmolLM2-135M-Instruct")
    models = (
        Path("fixtures/checkpoints", name).absolute() for name in ("llama", "qwen3_5", "qwen3_5_moe", "qwen2_5_vl")
    )
    session.run("python", "tests/benchmarks/audits.py", *models)
