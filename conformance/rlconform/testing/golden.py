"""Goldens: syrupy snapshots that all backends, entrypoints and devices share, compared within a tolerance."""

import json
import re
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from rlconform.errors import BackendError
from rlconform.resources import GOLDEN
from rlconform.testing.compare import EXACT, Tolerance, agrees, expect


class GoldenFile(SingleFileSnapshotExtension):
    """`golden/NAME.json`, whichever case asks for it."""

    file_extension = "json"
    _write_mode = WriteMode.TEXT
    tolerance = EXACT

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(GOLDEN / f"{index}.json")

    def serialize(self, data: Any, **_: Any) -> str:
        text = json.dumps(json.loads(json.dumps(data), parse_float=lambda text: float(f"{float(text):.7g}")), indent=1)
        return re.sub(r"(?<=[\d\[]),?\n +(?=[-\d])|(?<=\d)\n *(?=\])", _on_one_line, text) + "\n"

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return agrees(json.loads(serialized_data), json.loads(snapshot_data), self.tolerance)


def _on_one_line(gap: re.Match[str]) -> str:
    return ", " if gap[0].startswith(",") else ""


class Golden:
    """The `golden` fixture. A rule calls it only after its oracle has agreed with the same value."""

    def __init__(self, snapshot: SnapshotAssertion) -> None:
        self.snapshot = snapshot

    def __call__(self, name: str, observed: Any, tolerance: Tolerance = EXACT) -> None:
        # Attached per call: as the fixture's own extension, syrupy would delete what a partial run leaves unused.
        extension = type("GoldenFile", (GoldenFile,), {"tolerance": tolerance})
        if self.snapshot(name=name, extension_class=extension) != observed:
            stored = self.snapshot.executions[self.snapshot.num_executions - 1].recalled_data
            if stored is None:
                raise BackendError(f"golden/{name}.json is missing from this installation of rlconform")
            expect(f"result, against golden/{name}.json", observed, json.loads(stored), tolerance)
