from dataclasses import dataclass

from rlconform.protocol import Request
from rlconform.testing import cases, expect, rule


@dataclass(frozen=True, kw_only=True)
class Act(Request[int]):
    name: str


@rule("team.acts")
@cases(name=["a", "b"])
@cases(name=["optional"], held_to="should")
def acts(backend, name):
    """It gives 0."""
    expect("number", backend.call(Act(name=name)), 0)
