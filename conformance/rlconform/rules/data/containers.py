"""The stack's batch types, through which every row passes many times in a step."""

from collections.abc import Callable, Iterator
from typing import Any

from rlconform.protocol.jobs import Rearrange
from rlconform.testing import Backend, Scope, cases, expect, rule

Rows = list[int]
COUNT = 4
# For each operation its arguments, and from one of them the rows of each batch that results.
OPERATIONS: dict[str, tuple[list[Any], Callable[[Any], list[Rows]]]] = {
    "split": ([1, 2, 4], lambda parts: _in_batches(COUNT // parts)),
    "split-by-size": ([1, 3, 8], lambda size: _in_batches(size)),
    "mini-batches": ([1, 2], lambda size: _in_batches(size)),
    "join": ([1, 2, 4], lambda _: [_all()]),
    "select": ([[2, 0], [3], [1, 1, 3], [3, 2, 1, 0]], lambda rows: [rows]),
    "mask": ([[True, False, False, True]], lambda mask: [[row for row in _all() if mask[row]]]),
    "slice": ([[1, 3], [0, 4, 2], [3, None]], lambda bounds: [_all()[slice(*bounds)]]),
    "reorder": ([[2, 0, 3, 1]], lambda order: [order]),
    "repeat": ([1, 3], lambda times: [sorted(_all() * times)]),
    "tile": ([2], lambda times: [_all() * times]),
    "repeat-each": ([[2, 0, 1, 3]], lambda counts: [[row for row in _all() for _ in range(counts[row])]]),
    "pad": ([2, 3, 9], lambda size: [(_all() * size)[: COUNT + -COUNT % size]]),
    "unpad": ([2, 3, 9], lambda _: [_all()]),
    **dict.fromkeys(("union", "pickle", "convert", "collate"), ([None], lambda _: [_all()])),
}
# Of each row's tokens. Positions have four axes, so that a length of four is the one at which two axes can be confused.
LENGTHS = {"unequal": [3, 5, 2, 4], "equal": [3] * COUNT, "equal-in-pairs": [4, 4, 6, 6]}


def _all() -> Rows:
    return list(range(COUNT))


def _in_batches(size: int) -> list[Rows]:
    return [_all()[start : start + size] for start in range(0, COUNT, size)]


def _row(number: int, length: int) -> dict[str, Any]:
    tokens = [100 * number + place for place in range(length)]
    positions = [[1000 * axis + token for token in tokens] for axis in range(4)]
    objects = {"name": f"row{number}", "about": {"tags": [number] * number}, "parts": [{"n": number}] * (length - 1)}
    return {"tokens": tokens, "positions": positions, **objects}


def _offered(scope: Scope) -> Iterator[dict[str, str]]:
    for offer in scope.offers.get("batch_operations", ["DataProto.split"]):
        container, _, operation = offer.partition(".")
        for lengths in LENGTHS if container == "TensorDict" else ["equal"]:  # The others are padded.
            if operation in OPERATIONS:
                yield {"container": container, "operation": operation, "lengths": lengths}


@rule("data.containers", source="The same operation on a list of rows")
@cases(_offered)
def containers(backend: Backend, container: str, operation: str, lengths: str) -> None:
    """A batch keeps each row's tensors and objects together through an operation, and its input stays as it was.

    A field that is left in the old order gives a row another's reward, and nothing raises.
    """
    rows = [_row(number, length) for number, length in enumerate(LENGTHS[lengths])]
    arguments, expected = OPERATIONS[operation]
    for argument in arguments:
        seen = backend.call(Rearrange(container=container, name=operation, argument=argument, rows=rows))
        right = [[rows[row] for row in batch] for batch in expected(argument)]
        expect(f"batches for the argument {argument}", seen["batches"], right)
        expect("input afterwards", seen["input_afterwards"], rows)
