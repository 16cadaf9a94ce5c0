"""Repeat a case's requests under pdb, in the backend's interpreter."""

import argparse
import json
import signal
import subprocess

from rlconform.cli.target import add_target, options_from
from rlconform.engine.client import worker_command, worker_environment
from rlconform.engine.selection import select_cases
from rlconform.engine.session import open_session
from rlconform.errors import NothingJudged
from rlconform.resources import PACKAGE
from rlconform.supervisor import supervised
from rlconform.testing.evidence import current_evidence


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", nargs=1, metavar="ID")
    add_target(parser)


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    with open_session(options) as session:
        entries = session.run(select_cases(session.scope))
        print(f"{entries[0]['id']}: {entries[0]['outcome']}", flush=True)
        if not (requests := current_evidence().requests):
            raise NothingJudged("the case sent the backend no request")
        file, folder = session.workspace.root / "replay.json", session.client.folder
        client = session.kernel_client if current_evidence().kernels else session.client
        file.write_text(json.dumps([{"op": "start", "args": client.greeting()}, *requests]))
        client.close()
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C belongs to the debugger.
        command = [worker_command(options)[0], str(PACKAGE / "worker/replay.py"), str(file)]
        return subprocess.run(supervised(command), cwd=folder, env=worker_environment(folder), check=False).returncode
