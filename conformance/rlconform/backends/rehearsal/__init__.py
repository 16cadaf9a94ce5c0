"""The rehearsal of a user's job on a stack with verl's config: all that is cheap to read, and two steps, shrunk."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlconform.backends.journal import Journal
from rlconform.backends.rehearsal.course import Rehearsal, Started
from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.verl_like.commands import Commands, Program, as_the_job
from rlconform.protocol.rehearsal import Rehearse, Rehearsed
from rlconform.protocol.request import Settings
from rlconform.standins.speedups import loading_tokenizers_once


class Rehearsing(Commands):
    """A subclass supplies the methods that raise `NotImplementedError`."""

    def start_program(self, program: Program, entrypoint: str, config: Any) -> Started:
        """Run it until it would ask for devices."""
        raise NotImplementedError

    def run_program(self, program: Program, entrypoint: str, config: Any, journal: Journal) -> None:
        """Run it to its end, in this process."""
        raise NotImplementedError

    def host_keys(self, job: UserJob) -> Settings:
        """Those with which it trains on this machine, in float32."""
        raise NotImplementedError

    def read_rows(self, file: Path) -> Any:
        """Of a file that is not Parquet, as the stack reads it."""
        raise NotImplementedError

    def reward_function(self, config: Any) -> Callable[..., Any]:
        """The user's, or the stack's own, which chooses by the data source."""
        raise NotImplementedError

    def knows_word(self, word: str, kind: str) -> bool:
        """Whether the stack's code for that kind of name has it in quotes, and so may handle it unregistered."""
        return False

    def rounds_batches(self) -> bool:
        """Whether the workers round a batch that their devices do not divide, or refuse it."""
        return False

    def is_the_usual_trainer(self, program: Program) -> bool:
        """One that the stand-ins are known to serve."""
        return not program.own

    def rehearse(self, **fields: Any) -> Rehearsed:
        request, scratch = Rehearse(**fields), Path(tempfile.mkdtemp(dir=Path.cwd()))
        program = self.program(request.module, request.file)
        self.adapter.packages |= {program.module.partition(".")[0]} if program.own else set()
        with as_the_job(request.folder, request.environment, program), loading_tokenizers_once():
            job = UserJob(self, request, program, self.config_of(program, request.arguments)[0], scratch)
            Rehearsal(job).run()
        return job.answer
