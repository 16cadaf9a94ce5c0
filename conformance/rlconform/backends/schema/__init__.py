"""A stack's keys, each with values from its type, its documentation and the names that the stack's code has."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

from rlconform.backends.schema.names import Names
from rlconform.protocol.sweep import FOLDER, SPREAD, VISION, Schema

# These lead to other files, programs or hosts, or say where the job runs.
NOT_GENERATED = re.compile(
    r"^_|(^|_)(paths?|files?|url|host(name)?|port|address|cmd|hub|hdfs|shm|device|class|cls|module|lib|remote|key)(_|$)"
    r"|^(nnodes|n_gpus_per_node|use_v1|logger|report_to|use_cpu|(project|experiment|run)_name)$"
)
COUNT = re.compile(r"(size|len|length|steps|keep|turns|seed|factor)$")
# At 0, a first update's ratio of 1 lies on the clip's edge, and rounding decides which tokens have a gradient.
CLIP_WIDTH = re.compile(r"(clip_ratio|cliprange|epsilon)(_low|_high|_value)?")
QUOTED = re.compile(r"""["']([\w.-]+)["']""")
ELSEWHERE = re.compile(r"\.(custom_\w+|module)\.")  # The name of something in a user's file.
LISTED = re.compile(r"[\w-]+(?:(?:, |,? or | ?/ ?| \| )[\w-]+)+")


@dataclasses.dataclass
class Key:
    name: str  # With its sections.
    value: Any  # In the plainest job.
    default: Any
    annotation: Any = None
    doc: str = ""


def keys_of_dataclass(kind: Any, section: str) -> Iterator[Key]:
    hints = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(kind, include_extras=True)
    for field in (field for field in dataclasses.fields(kind) if field.init):
        default = field.default.value if isinstance(field.default, Enum) else field.default
        described = re.search(rf"^(\s+){field.name}\b.*:.*(\n\1\s+.*)*", kind.__doc__ or "", re.MULTILINE)
        doc = f"{field.metadata.get('help', '')} {described[0] if described else ''}"
        yield Key(f"{section}.{field.name}", default, default, hints.get(field.name, field.type), doc)


def schema_of(keys: Iterable[Key], names: Names, plug_ins: Sequence[str]) -> Schema:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    keys = (
        key for key in keys if not (NOT_GENERATED.search(key.name.rpartition(".")[2]) or ELSEWHERE.search(key.name))
    )
    settings = {key.name: _values(key, names) for key in keys}
    named = names.strings.intersection([*CAUSAL, *VISION])
    architectures = sorted(
        {name if name in VISION or f"{name}_text" not in CAUSAL else f"{name}_text" for name in named}
    )
    return Schema(settings={k: v for k, v in settings.items() if v}, plug_ins=[*plug_ins], architectures=architectures)


def _values(key: Key, names: Names) -> list[Any]:
    name, value, kinds = key.name.rpartition(".")[2], key.value, list(_parts(key.annotation))
    doc = f"{key.doc} {names.comments(name, key.default)}"
    may_be_unset = key.default is None or type(None) in kinds or re.search(r"\b(null|None)\b", doc)
    found: list[Any] = [None] if may_be_unset else []
    if dict in kinds or isinstance(value, dict):
        found = []
    elif name in ("steps", "ranks") and not value:
        found = [[1]] if name == "steps" else [[0]]
    elif isinstance(value, list) or list in kinds or tuple in kinds:
        usual = value if isinstance(value, list) and all(isinstance(each, str) for each in value) else []
        more = [word for word in _words(key, next(iter(usual), None), kinds, doc, names) if word not in usual]
        found = [[*usual, word] for word in more if float not in kinds] + [usual[:1]] * bool(usual[1:])
    elif isinstance(value, bool) or (bool in kinds and not isinstance(value, str)):
        found = [True, False]
    elif SPREAD.search(name):
        found = [2]
    elif name.endswith("_dir"):
        found = [FOLDER] if value is None else []
    elif isinstance(value, float) or float in kinds:
        found += [value / 2 if isinstance(value, int | float) and value > 0 else 0.1]
        found += [] if CLIP_WIDTH.fullmatch(name) else [0.0]
    elif isinstance(value, int) or (value is None and (int in kinds or COUNT.search(name))):
        found.append(64 if (value or 0) > 64 else 1 if (value or 0) > 1 else 2)
    elif isinstance(value, str | None):
        found += _words(key, key.default, kinds, doc, names)
    return [each for each in found if each != value]


def _parts(annotation: Any) -> Iterator[Any]:
    """The types in it, and the names that a `Literal`, an `Enum` or an `Annotated` admits."""
    yield typing.get_origin(annotation) or annotation
    if inspect.isclass(annotation) and not typing.get_origin(annotation) and issubclass(annotation, Enum):
        yield from (member.value for member in annotation)
    for part in typing.get_args(annotation):
        is_a_registry = isinstance(part, Collection) and not isinstance(part, str | type)
        yield from part if is_a_registry else _parts(part)


def _words(key: Key, default: Any, kinds: list[Any], doc: str, names: Names) -> list[str]:
    """One from the documentation counts if the code has it too."""
    lists = [re.findall(r"[\w-]+", each) for each in LISTED.findall(doc)]
    documented = [*QUOTED.findall(doc), *(word for words in lists if default in words for word in words)]
    words = [kind for kind in kinds if isinstance(kind, str)] or [
        *names.beside(key.name, default),
        *(word for word in documented if word in names.strings and word not in names.keys),
    ]
    return sorted(
        {word for word in words if re.fullmatch(r"[a-zA-Z][\w.-]*", word)} - {"null", "None", "true", "false"}
    )
