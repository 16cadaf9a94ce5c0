"""The built-in rewards, by data source. They pay on verl's scales, and math-verify compares the answers."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from rlref.data import gsm8k

Scores = dict[str, Any]  # With the `pred` that a majority votes on.


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds, if its braces close."""
    _, *boxes = re.split(r"\\(?:boxed|fbox)\s*\{", text)
    pieces = re.findall(r"\\.|.", boxes[-1], re.DOTALL) if boxes else []
    depths = list(accumulate({"{": 1, "}": -1}.get(piece, 0) for piece in pieces))
    return "".join(pieces[: depths.index(-1)]).strip() if -1 in depths else None


def _labels(text: str) -> dict[str, str]:
    """What math-verify drops, or reads as a product: a word, a number's unit, and its base."""
    plain = re.sub(r"\\(text\w*|mathrm|mbox)\b|\\[ ,;!]|[{}$~]", "", text).strip().lower()
    found = re.fullmatch(
        r"(?P<word>[a-z][a-z .]{2,})|[-\d.,:/]+\s*(_(?P<base>\d+)|(?P<unit>[a-z][a-z./^\d ]*?)s?)", plain
    )
    labels = {name: re.sub(r"[ .]", "", label) for name, label in found.groupdict().items() if label} if found else {}
    return {name: "".join(sorted(label)) if name == "unit" else label for name, label in labels.items()}


def is_right(answer: str | None, truth: Any) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    if not answer or answer == str(truth).strip():
        return bool(answer)
    wanted, labels = _labels(str(truth)), _labels(answer)
    if any(labels.get(name, label) != label for name, label in wanted.items()):
        return False
    gold, given = (parse(f"${str(text).strip().strip('$')}$", [LatexExtractionConfig()]) for text in (truth, answer))
    if not verify(gold, given):
        return False
    # It compares six decimal places, in which small numbers are all alike.
    with suppress(TypeError, ValueError):  # They may be no numbers.
        right, seen = float(gold[0]), float(given[0])
        return abs(right) >= 1e-2 or math.isclose(right, seen, rel_tol=1e-4)
    return True


def grade_school(solution_str: str, ground_truth: Any, **_: Any) -> Scores:
    score = gsm8k.compute_score(solution_str, ground_truth)
    return {"score": score, "acc": score, "pred": gsm8k.final_answer(solution_str) or ""}


def boxed_math(solution_str: str, ground_truth: Any, **_: Any) -> Scores:
    right = is_right(answer := last_boxed(solution_str), ground_truth)
    return {"score": right, "acc": right, "pred": answer or ""}


def dapo_math(solution_str: str, ground_truth: Any, **_: Any) -> Scores:
    """1 or -1 for the last line that has `Answer:`, or else for the last box. Yu et al., arXiv:2503.14476."""
    lines = re.findall(r"answer[\s*]*:[\s*]*([^\n]+)", solution_str, re.IGNORECASE)
    answer = last_boxed(lines[-1]) or lines[-1].strip("*.$ \r") if lines else last_boxed(solution_str)
    right = is_right(answer, ground_truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer or ""}


def geometry3k(solution_str: str, ground_truth: Any, **_: Any) -> Scores:
    """A tenth is for the form: a thought in `<think>`, and then a box."""
    scores = boxed_math(solution_str, ground_truth)
    formed = solution_str.startswith("<think>") and last_boxed(solution_str.partition("</think>")[2]) is not None
    return scores | {"score": 0.9 * scores["acc"] + 0.1 * formed, "format": formed}


BUILT_IN: dict[str, Callable[..., Scores]] = {
    gsm8k.DATA_SOURCE: grade_school,
    **dict.fromkeys(("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"), boxed_math),
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning", "aime*"), dapo_math),
    "hiyouga/geometry3k": geometry3k,
}
