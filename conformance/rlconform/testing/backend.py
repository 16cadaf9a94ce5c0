"""The `backend` and `oracle` fixtures: how a rule asks, and what each kind of reply means for its case."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from rlconform.errors import BackendError, Deviation, DeviceFault, UnclearRefusal
from rlconform.protocol import NotAdapted, Request, Unsupported
from rlconform.protocol.conventions import USUAL, Conventions
from rlconform.protocol.functions import UNKNOWN
from rlconform.protocol.offers import Description, Names, Offers, Trait
from rlconform.protocol.request import Answer
from rlconform.protocol.shapes import Malformed
from rlconform.protocol.unsupported import BY_CAUSE, Obstructed
from rlconform.testing.evidence import current_evidence
from rlconform.testing.options import Options


class Connection(Protocol):
    def describe(self) -> Description: ...

    def exchange(
        self, op: str, args: dict[str, Any], patience: float = 1, afresh: bool = False
    ) -> tuple[dict[str, Any], str]:
        """The worker's message, and all that it printed or logged meanwhile."""


@dataclass(frozen=True)
class Refusal:
    """What the stack raised, and for an exception without a message, the line of source that did."""

    type: str
    message: str
    line: str = ""
    place: str = ""  # The file and line of its innermost frame in the stack.
    function: str = ""  # Which has that line.
    caller: str = ""  # The innermost place in a project, if that called verl.
    statement: str = ""  # `raise` or `assert`, if a project's own code refused with that.
    is_deliberate: bool = False  # Whether any code, a library's too, first raised it with such a statement.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"

    @property
    def origin(self) -> dict[str, str]:
        of_a_project = {"called_from": self.caller, "refused_by": self.statement}
        return {"raised_at": self.place, "raised_in": self.function} | {k: v for k, v in of_a_project.items() if v}

    def deviation(self, workaround: str = "") -> Deviation:
        kind = DeviceFault if self.type == DeviceFault.__name__ else Deviation
        raised = self.origin | ({"workaround": workaround} if workaround else {})
        return kind(f"it raised {self}", "a result", f"raised {self.type}", raised)


@dataclass(frozen=True)
class Reply(Generic[Answer]):
    _answer: Any
    refusal: Refusal | None
    output: str

    @property
    def answer(self) -> Answer:
        """Reading it fails the case if the stack raised."""
        if self.refusal:
            raise self.refusal.deviation()
        return self._answer


def _raise_unless_answered(message: dict[str, Any], whose: str = "") -> None:
    if "obstacle" in message:
        raise Obstructed(message["unsupported"], *message["obstacle"])
    if "unsupported" in message:
        raise BY_CAUSE[message["cause"]](message["unsupported"])
    if "error" in message:
        raise BackendError(f"{whose}{message['error']}")


class Backend:
    """The stack under test, behind its adapter."""

    def __init__(self, connection: Connection, options: Options, kernels: Connection | None = None) -> None:
        self._connection, self.options, self._kernels = connection, options, kernels or connection
        self._afresh = False

    def with_kernels(self) -> "Backend":
        """The same stack where it finds the kernels that are installed. A CPU and `sim` have none."""
        current_evidence().kernels = True
        return Backend(self._kernels, self.options)

    def afresh(self) -> "Backend":
        """The same stack, which is also sent a request that it has answered before."""
        twin = copy.copy(self)
        twin._afresh = True
        return twin

    @property
    def offers(self) -> Offers:
        return self._connection.describe()["offers"]

    @property
    def takes_config_keys(self) -> bool:
        return "config" in self._connection.describe()

    @property
    def conventions(self) -> Conventions:
        """The declared ones, and the usual choice for the rest."""
        of_traits = (
            Conventions(entropy_mode="token-mean") if self.has_trait("entropy bonus by token") else Conventions()
        )
        return USUAL | of_traits | self.offers.get("conventions", {})

    def is_usual(self, *names: str) -> bool:
        """In these conventions. Only then can its result be that of a golden."""
        declared, usual = dict(self.conventions), dict(USUAL)
        return all(declared[name] == usual[name] for name in names)

    def has_trait(self, trait: Trait) -> bool:
        return trait in self.offers.get("traits", ())

    def require_offered(self, kind: Names, name: str) -> None:
        if name in self.offers.get(kind, ()):
            return
        if cause := self.offers.get("unreachable", {}).get(kind):
            raise NotAdapted(f"its {kind} cannot be reached: {cause}")
        if kind not in self.offers:
            raise NotAdapted(f"the adapter's `offers` names no {kind}")
        raise Unsupported(f"the stack has no {name}")

    def call(self, request: Request[Answer], *, patience: float = 1) -> Answer:
        """For valid input: the case fails if the stack raises. `patience` multiplies the timeout."""
        return self.reply_to(request, patience).answer

    def output_of(self, request: Request[Any]) -> str:
        """What the stack prints or logs on valid input."""
        reply = self.reply_to(request)
        if reply.refusal:
            raise reply.refusal.deviation()
        return reply.output

    def attempt(
        self,
        request: Request[Answer],
        *,
        control: Request[Any],
        cause: str,
        crashes: Collection[str] = (),
        patience: float = 1,
    ) -> Reply[Answer]:
        """For input that the stack may refuse. `control` is the like request without what is wrong with this one.

        A refusal counts only if the stack answers the control, and if the pattern `cause` is in its message or in the
        line that raised it. Otherwise the case fails, as it does for an exception of a type in `crashes`.
        """
        reply = self.reply_to(request, patience)
        if refusal := reply.refusal:
            if refusal.type in (*crashes, DeviceFault.__name__):
                raise refusal.deviation()
            self.call(control, patience=patience)
            del current_evidence().requests[-1:]
            if not re.search(cause, f"{refusal.message} {refusal.line}", re.IGNORECASE):
                reason = f"it refuses the input, but does not say what is wrong with it: {refusal}"
                expected = "a refusal that names the cause"
                raise UnclearRefusal(reason, expected, f"raised {refusal.type}", refusal.origin | {"level": "should"})
        return reply

    def reply_to(self, request: Request[Answer], patience: float = 1) -> Reply[Answer]:
        """For a rule that weighs an exception itself."""
        evidence, op, arguments = current_evidence(), request.operation(), request.fields_to_send()
        evidence.requests.append({"op": op, "args": arguments})
        try:
            message, output = self._connection.exchange(op, arguments, patience, self._afresh)
        except BackendError:
            evidence.ran.add(UNKNOWN)
            raise
        evidence.ran.update(message.get("ran", ()))
        evidence.stand_ins.update(message.get("stand_ins", ()))
        _raise_unless_answered(message)
        if "raised" in message:
            return Reply(None, Refusal(**message["raised"]), output)
        evidence.devices.update(message["devices"])
        evidence.precision = message["precision"]
        try:
            return Reply(request.answer_from(message["result"], self.conventions), None, output)
        except Malformed as problem:
            raise BackendError(f"the adapter's answer is malformed: {problem}") from None


class Oracle:
    """Right answers that need torch or transformers. `op` names a function in `rlconform.oracles`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def call(self, op: str, /, **args: Any) -> Any:
        message, _ = self._connection.exchange(op, args)
        _raise_unless_answered(message, "the oracle crashed: ")
        return message["result"]
