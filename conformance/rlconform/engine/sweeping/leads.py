"""What a stack's source says of where a choice leads: which functions read it, and which they call because of it."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from rlconform.engine.code import Texts, functions_of, words_in
from rlconform.rules.sweep.choices import is_a_setting

COMMON = 6  # A name that so many functions have leads nowhere.


def terms_of(choice: str) -> tuple[str, list[str]]:
    """The last name of its key, and the words of its value."""
    name, _, value = choice.partition("=")
    words = [word for word in re.split(r"\+" if is_a_setting(choice) else "-", value) if re.match(r"[A-Za-z]", word)]
    return name.rpartition(".")[2], [word for word in words if word not in ("true", "false", "null")]


class Leads:
    def __init__(self, texts: Texts, changed: Collection[str], edited: Collection[str] = ()) -> None:
        """`changed` has functions, and `edited` the words of the statements that differ."""
        self._edited = set(edited)
        self.readers = defaultdict[str, set[str]](set)  # By word, the functions that have it.
        self._named = defaultdict[str, set[str]](set)  # By a function's name, its class's, or one that registers it.
        self._branches = defaultdict[str, list[tuple[str, set[str]]]](list)  # By a word of the test, those below it.
        for name, function in functions_of(texts):
            for word in words_in(function):
                self.readers[word].add(name)
            owner, _, own = name.rpartition(":")[2].rpartition(".")
            for word in {owner if own == "__init__" else own} | words_in(*function.decorator_list):
                self._named[word].add(name)
            for node in (node for node in ast.walk(function) if isinstance(node, ast.If)):
                below = words_in(*node.body, *node.orelse)
                for word in words_in(node.test):
                    self._branches[word].append((name, below))
        self.changed, self.near = set(changed), set(changed)
        for _ in range(2):  # Their callers, and those of these.
            names = [word for word, named in self._named.items() if len(named) < COMMON and named & self.near]
            self.near.update(*(self.readers[word] for word in names if len(self.readers[word]) < COMMON))

    def is_read(self, choice: str, ran: frozenset[str]) -> bool:
        return not is_a_setting(choice) or not self.readers[terms_of(choice)[0]].isdisjoint(ran)

    def opens(self, choice: str, ran: frozenset[str]) -> set[str]:
        """The functions that a job which `ran` these may also run with the choice."""
        name, values = terms_of(choice)
        below = (words for term in values or [name] for reader, words in self._branches[term] if reader in ran)
        return self._functions_named(set(values).union(*below)) - ran

    def aim(self, choice: str, ran: frozenset[str]) -> float:
        """From 0 to 1: how surely it leads such a job to an edited statement."""
        if not self.changed:
            return 0
        name, values = terms_of(choice)
        readers = self.changed & self.readers[name].union(*(self.readers[value] for value in values))
        opened = self.opens(choice, ran)
        if opened & self.changed or (readers & ran and not self._edited.isdisjoint([name, *values])):
            return 1
        may_lead_anywhere = not is_a_setting(choice)  # The source does not tell where rows or tools go.
        return 0.3 if readers & ran or may_lead_anywhere else 0.1 if readers or opened & self.near else 0

    def _functions_named(self, words: Iterable[str]) -> set[str]:
        return set[str]().union(*(self._named[word] for word in words if len(self._named.get(word, ())) < COMMON))
