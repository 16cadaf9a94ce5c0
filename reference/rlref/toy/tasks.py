"""The toy tasks: their rows, their reward and their tool.

The trainer loads this file by its path, as it would yours.
"""

import io
import random
import re
from typing import Any

from PIL import Image

from rlref.tokens import function_tool

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (220, 220, 30)]


def digits(question: int, rng: random.Random) -> dict[str, Any]:
    """Repeat the first of four digits."""
    return {"prompt": f"{question:04}", "reward_model": {"ground_truth": f"{question:04}"[0]}}


def image(question: int, rng: random.Random) -> dict[str, Any]:
    """Give the number of the colour of a noisy picture. The text is always the same."""
    colour = rng.randrange(len(COLOURS))
    pixels = bytes(channel + rng.randint(-30, 30) for _ in range(16 * 16) for channel in COLOURS[colour])
    file = io.BytesIO()
    Image.frombytes("RGB", (16, 16), pixels).save(file, "PNG")
    return {"prompt": "<image>?", "images": [{"bytes": file.getvalue()}], "reward_model": {"ground_truth": str(colour)}}


def tool(question: int, rng: random.Random) -> dict[str, Any]:
    """Call a tool that rolls a die, and then say what it rolled."""
    return {"prompt": "?", "reward_model": {"ground_truth": ""}}


@function_tool
def roll() -> str:
    """Roll a die with four sides."""
    return random.choice("1234")


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> Any:
    if data_source != "tool":
        return float(solution_str[:1] == ground_truth)
    right = bool(re.match(r"<tool_call>[^<]*</tool_call>tool(\d)assistant\1", solution_str))
    return {"score": right + 0.1 * bool(re.match(r"<tool_call>[^<]*</tool_call>tool", solution_str)), "acc": right}
