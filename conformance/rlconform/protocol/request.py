"""The base of every operation."""

import dataclasses
import re
from typing import Annotated, Any, Generic, TypeVar, cast, get_args, get_origin

from rlconform.protocol.conventions import USUAL, Conventions
from rlconform.protocol.shapes import Malformed, Shape, Sizes, check_lengths, checked, hints

Answer = TypeVar("Answer")

Rows = list[list[float]]
PerToken = Annotated[Rows, Shape("rows", "tokens")]  # Padded on the right.
Mask = Annotated[list[list[int]], Shape("rows", "tokens")]  # 1 where the policy chose the token.
Settings = dict[str, Any]  # By name, or by dotted config key.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(Generic[Answer]):
    """A subclass `PolicyLoss` goes to the adapter's method `policy_loss`. A field at its default is not sent."""

    @classmethod
    def operation(cls) -> str:
        return re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    def answer_type(cls) -> Any:
        return get_args(cast(Any, cls).__orig_bases__[0])[0]

    def fields_to_send(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def answer_from(self, result: Any, conventions: Conventions = USUAL) -> Answer:
        """The adapter's result as an answer to this request. Raises `Malformed`."""
        sizes = self._sizes()
        answer = checked(result, self.answer_type(), self.operation(), sizes)
        if sizes is not None:
            answer = self.in_usual_layout(answer, conventions)
            self.check(answer)
        return answer

    def in_usual_layout(self, answer: Answer, conventions: Conventions) -> Answer:
        """For an answer that comes as the stack lays it out."""
        return answer

    def check(self, answer: Answer) -> None:
        """For what no `Shape` can say."""

    def _sizes(self) -> Sizes | None:
        """None if the request is misshapen on purpose."""
        sizes: Sizes = {}
        for name, kind in hints(cast(Any, type(self))).items():
            if get_origin(kind) is Annotated:
                try:
                    check_lengths(getattr(self, name), get_args(kind)[1].axes, name, sizes)
                except Malformed:
                    return None
        return sizes
