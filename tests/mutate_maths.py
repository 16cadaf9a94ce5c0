"""Mutation testing of `rlref.algorithms`, judged by the conformance rules alone.

Each mutant changes one operator, number, call or condition. Error messages are left alone. A survivor counts against
the rules unless `equivalent_mutants.txt` says why it cannot change a result.
"""

import ast
import copy
import re
import sys
from collections import Counter
from pathlib import Path

from mutation import RLREF, first_objection, mutable_reference

from rlconform.engine.selection import select_cases

SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.And: ast.Or,
}
SWAPS |= {
    ast.Or: ast.And,
    ast.Lt: ast.Gt,
    ast.Gt: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
NAMES = {
    "minimum": "maximum",
    "maximum": "minimum",
    "min": "max",
    "max": "min",
    "sum": "mean",
    "mean": "sum",
    "any": "all",
    "all": "any",
}
DROPPED = (
    "detach",
    "clamp",
    "abs",
    "exp",
    "expm1",
    "log",
    "square",
    "sqrt",
    "sign",
    "live",
    "widened",
    "masked_whiten",
)
# The cases that can reach each module, in the order in which they are tried.
REACH = {
    "advantages": ["advantage"],
    "groups": ["advantage"],
    "masked": ["advantage", "loss"],
    "kl": [r"loss\.kl|advantage\.kl"],
    "aggregation": [r"loss\.(aggregation|value)", "loss"],
    "losses": [r"loss\.(value|logits)", r"update\.(actor|critic|sft)/v?\w+/(llama|qwen3_5)/", "run.plain-loop/v1"],
}


def changes(node):
    """Nodes to put in its place."""
    changed = copy.deepcopy(node)
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        changed.ops[0] = SWAPS[type(node.ops[0])]()
        yield changed
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    elif isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    elif isinstance(node, ast.Call):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if name in NAMES:
            setattr(changed.func, "attr" if isinstance(node.func, ast.Attribute) else "id", NAMES[name])
            yield changed
        if name in DROPPED:
            yield node.func.value if isinstance(node.func, ast.Attribute) else node.args[0]
        if name == "where":
            yield from node.args[1:]


def mutants(file):
    tree = ast.parse(file.read_text())

    def visit(parent, scope):
        scope = getattr(parent, "name", scope) if isinstance(parent, ast.FunctionDef | ast.ClassDef) else scope
        for field, value in ast.iter_fields(parent):
            for index, node in enumerate(value if isinstance(value, list) else [value]):
                if (
                    not isinstance(node, ast.AST)
                    or isinstance(node, ast.Raise | ast.JoinedStr)
                    or field in ("annotation", "returns")
                ):
                    continue
                place = (value.__setitem__, index) if isinstance(value, list) else (parent.__setattr__, field)
                for replacement in changes(node):
                    place[0](place[1], replacement)
                    yield f"{file.stem}.{scope}: {ast.unparse(node)} -> {ast.unparse(replacement)}", ast.unparse(tree)
                    place[0](place[1], node)
                yield from visit(node, scope)

    return visit(tree, "")


def main(*names):
    lines = Path(__file__).with_name("equivalent_mutants.txt").read_text().splitlines()
    equivalent, survivors, killed = {line for line in lines if not line.startswith("#")}, [], 0
    with mutable_reference(rule=("advantage", "loss", "update"), case=("run.plain-loop/v1/no-kl",)) as session:
        cases, killers = select_cases(session.scope), []
        assert not first_objection(session, {}, cases)
        for file in (file for file in sorted((RLREF / "algorithms").glob("*.py")) if not names or file.stem in names):
            parts = [[case for case in cases if re.match(reach, case.id)] for reach in REACH.get(file.stem, ["loss"])]
            repeats = Counter()
            for change, text in mutants(file):
                repeats[change] += 1
                name = change if repeats[change] == 1 else f"{change} (#{repeats[change]})"
                # The cases that killed the last mutants are the likeliest to kill the next.
                rounds = [killers[-8:], *parts]
                sources = {f"algorithms/{file.name}": text}
                objection = (
                    None
                    if name in equivalent
                    else next(filter(None, (first_objection(session, sources, part) for part in rounds)), None)
                )
                if objection:
                    killed += 1
                    killers = [
                        *(case for case in killers if case.id != objection["id"]),
                        *(c for c in cases if c.id == objection["id"]),
                    ]
                elif name not in equivalent:
                    survivors.append(name)
                    print(f"survived {name}", flush=True)
    score = killed / (killed + len(survivors))
    print(f"{killed} of {killed + len(survivors)} mutants killed: {score:.1%}")
    return score < 0.95


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
