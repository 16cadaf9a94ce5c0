"""Stand-ins: what takes the place of hardware, a cluster, a sampler or a library while a stack runs in the worker.

Whatever is replaced is replaced through a `StandIn`, and so is named in the report, on each case that used it.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

PASSES_BLAME = True

USED: set[str] = set()  # Since the worker's last answer.


@dataclass(frozen=True)
class StandIn:
    name: str
    description: str

    def use(self) -> None:
        USED.add(f"{self.name}: {self.description}")

    @contextmanager
    def patch(self, owner: Any, /, **attributes: Any) -> Iterator[None]:
        """With `create=True`, the owner need not have them."""
        self.use()
        with mock.patch.multiple(owner, **attributes):
            yield

    @contextmanager
    def patch_items(self, mapping: MutableMapping[str, Any], items: Mapping[str, Any]) -> Iterator[None]:
        """All that is written to the mapping meanwhile is undone too."""
        self.use()
        with mock.patch.dict(mapping, items):
            yield

    def install(self, owner: Any, /, **attributes: Any) -> None:
        """For the rest of the worker's life."""
        self.use()
        for name, value in attributes.items():
            setattr(owner, name, value)


def tap(owner: Any, /, **wrappers: Any) -> AbstractContextManager[Any]:
    """A patch that only watches or stops the stack's code. A wrapper that changes a result must `use` a stand-in."""
    return mock.patch.multiple(owner, **wrappers)


def tap_items(mapping: MutableMapping[str, Any], items: Mapping[str, Any]) -> AbstractContextManager[Any]:
    return mock.patch.dict(mapping, items)


def do_nothing(*_: Any, **__: Any) -> None:
    pass


# Those that several adapters have. The others are beside their code.
SAMPLER = StandIn("sampler", "scripted samples in place of the inference engine's")
TOOLS = StandIn("tools", "scripted tools")
ENGINE_MEMORY = StandIn("engine memory", "an inference engine that only keeps the weights that it is sent")
REQUEST_VALUES = StandIn("request's values", "the request's numbers in place of those that a step computed")
NO_CHECKPOINT = StandIn("no checkpoint", "nothing is saved after a single update")
STITCHED = StandIn("stitched step", "the adapter calls the parts of a step in turn, in place of the trainer's loop")
