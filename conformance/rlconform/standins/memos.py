"""Where a function may compute something once, for all its later calls."""

import ast
import re
from collections.abc import Iterator

from rlconform.protocol.functions import Function

MUTATIONS = ("add", "append", "extend", "insert", "register", "setdefault", "update")
OF_A_CLASS = re.compile(r"(type|globals)\(|[\w.]+\.__class__")  # Or of a module.
Block = list[ast.stmt]


def lasting_parts(function: Function) -> Iterator[tuple[Block, slice]]:
    """All of one under a cache. Otherwise what leads to a write to a module or a class, or a test of that skips."""
    if any("cache" in ast.unparse(each) for each in function.decorator_list):
        yield function.body, slice(0, len(function.body))
        return
    nodes = list(ast.walk(function))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)} - {"cls"} | {"torch"}
    own -= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}

    def shared(node: ast.AST) -> set[str]:
        """The names of what it writes there."""
        targets = ((target, re.split(r"[.\[]", target)[0]) for target in _written(node))
        found = (each for each, root in targets if OF_A_CLASS.match(each) or (root.isidentifier() and root not in own))
        return {each.partition("[")[0].rpartition(".")[2] for each in found}

    kept = shared(function)
    for block in _blocks(function) if kept else ():
        for place, statement in enumerate(block):
            is_a_test = isinstance(statement, ast.If) and not kept.isdisjoint(
                re.findall(r"\w+", ast.unparse(statement.test))
            )
            if is_a_test or (not any(_blocks(statement)) and shared(statement)):
                start = place if is_a_test else 0
                may_skip = any(isinstance(n, ast.Return) for each in block[start : place + 1] for n in ast.walk(each))
                yield block, slice(start, len(block) if may_skip else place + 1)


def _blocks(node: ast.AST) -> Iterator[Block]:
    for each in ast.walk(node):
        blocks = (getattr(each, field, None) for field in ("body", "orelse", "finalbody"))
        yield from (block for block in blocks if isinstance(block, list) and block)


def _written(part: ast.AST) -> Iterator[str]:
    for node in ast.walk(part):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATIONS:
            yield ast.unparse(node.func.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and node.args:
            yield ast.unparse(node.args[0])
