"""A checkout's launch scripts, and the keys in them that nothing reads."""

import re
from collections.abc import Sequence
from typing import Any

from rlconform.backends.verl.stack import Stack
from rlconform.backends.verl_like.training import Training


class Recipes(Stack, Training):
    def recipes(self) -> dict[str, str]:
        root = self.config_folder.parents[2]
        scripts = sorted(root.glob("examples/**/*.sh")) if self.source else []
        return {
            str(path.relative_to(root)): str(path)
            for path in scripts
            if path.is_file() and "verl.trainer." in path.read_text(errors="replace")
        }

    def config_name(self, module: str) -> str | None:
        declared = re.search(r"""@hydra\.main\(.*config_name=["'](\w+)""", self.code.texts.get(module, ""))
        return declared[1] if declared else super().config_name(module)

    def unread_keys(self, arguments: Sequence[str], config: Any) -> list[str]:
        """Those whose name is nowhere in verl's code. What a mapping of free keys holds is passed on, not read."""
        words = self.once("words", lambda: set(re.findall(r"\w+", " ".join(self.code.texts.values()))))
        keys = [argument.lstrip("+~").partition("=")[0] for argument in arguments if "=" in argument]
        return [
            key
            for key in keys
            if "." in key
            and key.rpartition(".")[2] not in words
            and not re.search(r"kwargs|override_|env_vars|hydra|@", key)
        ]
