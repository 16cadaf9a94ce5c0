import pytest
from helpers import ADAPTERS, run_cli


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments, **options: run_cli(*arguments, cwd=tmp_path, **options)


@pytest.fixture
def toy(cli):
    """Run `family.upgrade` on a backend that needs no library, and that misbehaves on gemma4 as `trouble` says."""

    def run(trouble="", *arguments):
        selection = () if {"--rule", "--case"} & set(arguments) else ("--rule", "family.upgrade")
        return cli("run", "--backend", ADAPTERS / "toy.py", *selection, *arguments, env={"TROUBLE": trouble})

    return run
