"""The scratch folder of a run, where rules derive the files that they need from the fixtures."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rlconform.protocol import Unsupported
from rlconform.resources import FIXTURES


class Workspace:
    def __init__(self, root: Path, lacking: Collection[str] = (), source: str | None = None) -> None:
        """`lacking` names the architectures that the backend cannot load."""
        self.root, self.lacking = root, lacking
        self.places = {str(root): "$SCRATCH", str(FIXTURES): "$FIXTURES"}
        if source:
            self.places[f"{Path(source).absolute()}/"] = "$SOURCE/"

    def checkpoint(self, model_type: str, *edits: Callable[[Path], None], name: str = "") -> str:
        """A copy of a fixture checkpoint, changed by each of `edits`."""
        if model_type in self.lacking:
            raise Unsupported(f"the stack has no {model_type} architecture")
        folder = self.root / "checkpoints" / (name or "+".join([model_type, *(edit.__name__ for edit in edits)]))
        if not folder.exists():
            shutil.copytree(FIXTURES / "checkpoints" / model_type, folder, copy_function=shutil.copyfile)
            folder.chmod(0o755)  # An installation may be read-only, and copytree copies that.
            for edit in edits:
                edit(folder)
        return str(folder)

    def folder(self, name: str) -> str:
        """A place for a backend to write to."""
        return str(self.root / "runs" / name)

    def write(self, name: str, text: str) -> str:
        """A file in a folder that its content names, so that equal requests stay equal."""
        file = self.root / "files" / hashlib.sha256(text.encode()).hexdigest()[:8] / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        return str(file)

    def portable(self, value: Any) -> Any:
        """`value` as strict JSON that reads the same on every machine."""
        if isinstance(value, dict):
            return {str(key): self.portable(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.portable(item) for item in value]
        if isinstance(value, str):
            for place, name in self.places.items():
                value = value.replace(place, name)
            return value.encode(errors="backslashreplace").decode()
        return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
