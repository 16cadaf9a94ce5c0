"""verl's console log and its file of metrics, as a stream. Ray's prefixes, colours and progress bars are skipped."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from rlconform.protocol.record import Record, RecordedStep
from rlconform.protocol.request import Settings

LINE_LENGTH, MOST_KEYS, STEPS_AT_ONCE = 1 << 20, 10_000, 1000
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
PREFIX = re.compile(r".*?\((?:\w+ )?pid=(\d+)[^)]*\) ")
STEP = re.compile(r"step(?<!\wstep):(\d{1,9}) - ")
NUMBER = r"(?:np\.\w+\(|tensor\()?(-?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))"
TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ITEM = re.compile(
    rf"'(?P<key>[\w./-]+)' *: *(?:(?P<section>{{)|(?P<value>{TEXT}|\[[^][]*]|[\w.+-]+)(?= *[,}}]))?|{TEXT}|}}"
)
CONFIG = "{'actor_rollout_ref': {"
KEPT = ("actor/", "critic/", "response_length/", "prompt_length/", "rollout_corr/k", "training/rollout_probs", "train/")
METRIC = re.compile(rf" - ((?:{'|'.join(KEPT)})[^: ]*):{NUMBER}")


class Printout:
    """A config that `pprint` wrote. Each line is placed by its indentation, since Ray may lose or split one."""

    def __init__(self, line: str) -> None:
        prefix = PREFIX.match(line)
        self.process, self.width = prefix and prefix[1], line.index(CONFIG)  # A launcher may put a time before each.
        self.config, self.sections = dict[str, Any](), list[tuple[int, str]]()
        self.last = line[self.width :].removesuffix("\n")
        self._read(self.last)

    def add(self, line: str) -> None:
        prefix = PREFIX.match(line)
        text = line[prefix.end() if prefix else self.width :]
        if (prefix and prefix[1]) == self.process and len(self.config) < MOST_KEYS:
            is_a_rest = not self.last.rstrip().endswith(",") and not re.match("  +'", text) and len(self.last) < 1000
            self.last = self.last * is_a_rest + text.removesuffix("\n")
            if re.match(" +'|" + re.escape(CONFIG), self.last):
                self._read(self.last)

    def _read(self, text: str) -> None:
        sections = self.sections = [section for section in self.sections if section[0] < len(text) - len(text.lstrip())]
        for item in ITEM.finditer(text):
            if item["section"]:
                sections.append((item.start(), item["key"]))
            elif item["value"]:
                with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
                    value = json.loads(json.dumps(ast.literal_eval(item["value"])))
                    self.config[".".join([*(key for _, key in sections), item["key"]])] = value
            elif item[0] == "}":
                del sections[-1:]


def _step_in(line: str) -> RecordedStep | None:
    """The last number of a line that is cut off may lack digits."""
    if line.lstrip().startswith('{"'):
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            logged = json.loads(line)
            given = ((key, "nan" if value is None else value) for key, value in logged["data"].items())
            return {"number": int(logged["step"]), "metrics": {k: float(v) for k, v in given if k.startswith(KEPT)}}
    if "step:" not in line or not (found := STEP.search(line)):
        return None
    end = len(line) if line.endswith("\n") else line.rfind(" - ")
    metrics = {key: float(number) for key, number in METRIC.findall(line, found.end() - 3, end)}
    return {"number": int(found[1]), "metrics": metrics}


def records_in(lines: Iterable[str], record_of: Callable[[Settings], Record]) -> Iterator[tuple[int, Record]]:
    """Each run's number, with some of its steps at a time. A run starts at a config, or where the steps go back."""
    run, last, record, printout = 0, None, record_of({}), None
    for line in lines:
        line = COLOUR.sub("", line) if "\x1b" in line else line
        if CONFIG in line:
            printout = Printout(line)
        elif (step := _step_in(line)) and step["metrics"]:
            is_new = printout or last is None or step["number"] < last
            if record["steps"] and (is_new or len(record["steps"]) >= STEPS_AT_ONCE):
                yield run, record
                record = record | {"steps": []}
            if is_new:
                run, record, printout = run + 1, record_of(printout.config if printout else {}), None
            record["steps"].append(step)
            last = step["number"]
        elif printout:
            printout.add(line)
    if record["steps"]:
        yield run, record
    if printout:  # A job that ended before its first step.
        yield run + 1, record_of(printout.config)
