import math

import pytest
from hypothesis import strategies as st

from rlconform.errors import Deviation
from rlconform.testing.compare import Tolerance, agrees, expect, require
from rlconform.testing.properties import for_all

LOOSE = Tolerance(absolute=0.1, relative=0.01)


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        (math.nan, 1.0),
        (math.nan, math.nan),
        (math.inf, 1e30),
        (1.2, 1.0),
        (1001, 1000),
        ([1.0], [1.0, 2.0]),
        ({"a": 1.0}, {"a": 1.0, "b": None}),
        (None, 0.0),
        ("1.0", 1.0),
    ],
)
def test_no_tolerance_covers(observed, expected):
    assert not agrees(observed, expected, LOOSE)


def test_a_tolerance_is_absolute_plus_relative():
    assert agrees([0.09, 101.0], [0.0, 100.0], LOOSE)


def test_a_deviation_shows_the_surroundings_of_the_first_difference():
    right = list(range(1000))
    with pytest.raises(Deviation, match=r"wrong ids, first at \[stream\]\[500\]") as caught:
        expect("ids", {"stream": [*right[:500], -1, *right[501:]]}, {"stream": right})
    assert caught.value.observed == [496, 497, 498, 499, -1, *range(501, 508)]


def test_a_failing_property_is_shrunk_in_the_same_way_on_every_run():
    def shrunk():
        tried = []

        def check(numbers):
            tried.append(numbers)
            require(sum(numbers) < 100, "too much", expected=None, observed=numbers)

        with pytest.raises(Deviation) as caught:
            for_all(st.lists(st.integers(0, 1000)), check, count=50)
        return caught.value.observed, tried

    assert shrunk() == shrunk()
    assert shrunk()[0] == [100]
