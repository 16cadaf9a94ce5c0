"""The RL dataset and the SFT dataset, from files to token ids."""

from collections.abc import Callable
from typing import Any

from rlconform.protocol.tokens import Rollout, Sampled, SftDataset, StoredRows
from rlconform.rules.data.rows import answered, parquet, sft_row
from rlconform.rules.shared.offered import with_older
from rlconform.rules.tokens.conversations import TOOLS, image, sized_for
from rlconform.rules.tokens.streams import expect_ids
from rlconform.testing import Backend, Oracle, Workspace, cases, expect, require, rule

DATA_DOCS = "verl's data config"
TOO_LONG = r"length|too long|truncat"  # In the refusal of a row.
SAMPLE: list[Sampled] = [{"ids": [48], "log_probs": [-1.0]}]


def row(text: Any, **others: Any) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": text}], "data_source": "any", **others}


def request(model: str, files: list[StoredRows], tools: Any = (), **data: Any) -> Rollout:
    """Rows go from files, through the dataset, to the sampler."""
    config = {f"data.{key}": value for key, value in {"max_prompt_length": 2048, "shuffle": False, **data}.items()}
    return Rollout(model=model, files=files, tools=tools, samples=SAMPLE, config=config)


def prompts(backend: Backend, *arguments: Any, **data: Any) -> list[list[int]]:
    return [episode["prompt"] for episode in backend.call(request(*arguments, **data))]


EXTRAS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "text": ("llama", {}, {}),
    "tools": ("llama", {}, {"tools": TOOLS}),
    "template-arguments": ("llama", {}, {"apply_chat_template_kwargs": {"style": "terse"}}),
    "processor": ("qwen3_5", {}, {"tools": TOOLS, "apply_chat_template_kwargs": {"enable_thinking": False}}),
    "image": ("qwen3_5", {"images": [image(1, 32, 48)["image"]]}, {}),
    "qwen2_5_vl-processor": ("qwen2_5_vl", {}, {}),
    "qwen2_5_vl-image": ("qwen2_5_vl", {"images": [image(1, 112, 168)["image"]]}, {}),
}


@rule("data.length-filter", source=DATA_DOCS)
@cases(prompt=with_older(EXTRAS))
def length_filter(backend: Backend, oracle: Oracle, files: Workspace, prompt: str) -> None:
    """`filter_overlong_prompts` keeps a prompt of exactly `max_prompt_length` tokens, and drops one of a token more.

    It must count what the rollout builds: tools, template arguments and the expanded image too.
    """
    model_type, media, data = EXTRAS[prompt]
    path = files.checkpoint(model_type)
    options = {"tools": data.get("tools"), **data.get("apply_chat_template_kwargs", {})}
    content = [{"type": "image", "image": media["images"][0]}, {"type": "text", "text": "11"}] if media else "11"
    messages = row(content)["prompt"]
    fits = oracle.call(
        "template.whole", path=path, vision=model_type != "llama", messages=messages, options=options, prompt=True
    )["ids"]
    rows = [row(f"<image>{digits}" if media else digits, **media) for digits in ("111", "11", "1")]
    kept = prompts(backend, path, [parquet(*rows)], filter_overlong_prompts=True, max_prompt_length=len(fits), **data)
    expect("lengths of the prompts that are kept", [len(ids) for ids in kept], [len(fits), len(fits) - 1])
    expect_ids(oracle, path, "prompt", (fits, []), (kept[0], []))


@rule("data.truncation", source=DATA_DOCS)
@cases(truncation=("error", "left", "right"))
def truncation(backend: Backend, files: Workspace, truncation: str) -> None:
    """Without the filter, an overlong prompt is refused, or loses the side that `data.truncation` names.

    Cut on the left where an error was asked for, a prompt silently loses its instructions.
    """
    path, stored = files.checkpoint("llama"), [parquet(row("0123456789"))]
    (whole,) = prompts(backend, path, stored)
    limit: dict[str, Any] = {"filter_overlong_prompts": False, "max_prompt_length": len(whole) - 1}
    asked = request(path, stored, truncation=truncation, **limit)
    if truncation == "error":
        refusal = backend.attempt(asked, control=request(path, stored), cause=TOO_LONG).refusal
        require(refusal, "an overlong prompt was cut silently", expected="a refusal", observed="a prompt")
    else:
        expect("prompt", backend.call(asked)[0]["prompt"], whole[1:] if truncation == "left" else whole[:-1])


PARTS = [{"type": "text", "text": "What is on?"}]
STORAGE: dict[str, Callable[[list[Any]], list[StoredRows]]] = {
    "json-lines": lambda rows: [{"format": "jsonl", "rows": rows}],
    "two-files": lambda rows: [parquet(rows[0]), parquet(rows[1])],
    "with-neighbour": lambda rows: [
        parquet(*rows, {**rows[0], "prompt": [{"role": "user", "content": [image(2), *PARTS]}]})
    ],
}


@rule("data.storage-form", source="A row means the same however it is stored")
@cases(form=STORAGE)
@cases(form=("json-lines", "two-files"), model_type=with_older(["qwen2_5_vl"], "llama"))
def storage_form(backend: Backend, files: Workspace, form: str, **other: str) -> None:
    """A row gives the same prompt from Parquet or JSON Lines, from one file or two, and beside any other row.

    Parquet gives each row its neighbours' fields as nulls, and a template may take a null `image` for an image.
    """
    path = files.checkpoint(other.get("model_type", "qwen3_5"))
    # Older stacks take content only as text.
    rows = [row("What is on?"), row("And now?")] if other else [row(PARTS), row([{"type": "text", "text": "And now?"}])]
    seen, plain = prompts(backend, path, STORAGE[form](rows))[:2], prompts(backend, path, [parquet(*rows)])
    expect("number of distinct prompts from two rows", len(set(map(tuple, plain))), 2)
    expect("prompts", seen, plain)


@rule("data.image-form", source="The forms that verl's datasets document")
@cases(dataset=("rl", "sft"), form=("bytes", "path", "image-key"), model_type=("qwen3_5", "qwen2_5_vl"), tier="full")
def image_form(backend: Backend, files: Workspace, dataset: str, form: Any, model_type: str) -> None:
    """An image gives the same tokens and pixels as bytes, as a path or in a mapping, or its form is refused.

    Each tool that writes a dataset has its own.
    """
    path, pictures = files.checkpoint(model_type), [sized_for(model_type, image(shade))["image"] for shade in (1, 2)]
    stored = row("<image>or<image>?", images=pictures)
    stored["messages"] = [*stored["prompt"], {"role": "assistant", "content": "Both."}]

    def reading(file: StoredRows) -> Any:
        return request(path, [file]) if dataset == "rl" else SftDataset(model=path, files=[file], config={})

    usual = reading(parquet(stored))
    reply = backend.attempt(reading(parquet(stored) | {"images_as": form}), control=usual, cause="image")
    if not reply.refusal:
        expect("tokens and pixels", reply.answer, backend.call(usual))


def _asking(text: str, **others: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}], **others}


def _calling(**arguments: Any) -> dict[str, Any]:
    made = {"type": "function", "function": {"name": "echo", "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [made]}, {"role": "tool", "content": "on"}]
    question, answer = _asking("Is it on?")["messages"]
    return {"messages": [question, *turns, answer]}


# A checkpoint, and two rows that differ in their fields.
NEIGHBOURS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    "list-arguments": ("llama", [_calling(texts=["a", "b"]), _calling(texts=["c"])]),
    "other-arguments": ("llama", [_calling(text="a"), _calling(count=2)]),
    "no-call": ("llama", [_calling(text="a"), _asking("Is it?")]),
    "no-image": ("qwen3_5", [_asking("<image>Is it?", images=[image(1)["image"]]), _asking("Is it?", images=[])]),
}


@rule("data.sft-neighbours", source="The chat template's own render of each row")
@cases(rows=NEIGHBOURS)
def sft_neighbours(backend: Backend, oracle: Oracle, files: Workspace, rows: str) -> None:
    """SFT rows that differ in their calls, arguments or images each have their own text, from one file.

    Parquet gives a call its neighbours' arguments as nulls, and the model is then taught to write those.
    """
    model_type, stored = NEIGHBOURS[rows]
    path = files.checkpoint(model_type)
    items = backend.call(SftDataset(model=path, files=[parquet(*stored)], config={}))
    expect("number of rows", len(items), 2)
    for item, given in zip(items, stored, strict=True):
        question, *others = given["messages"]
        if given.get("images"):
            parts = [{"type": "image", "image": given["images"][0]}, {"type": "text", "text": "Is it?"}]
            question = {**question, "content": parts}
        whole = {"path": path, "vision": model_type != "llama", "options": {}, "prompt": False}
        right = oracle.call("template.whole", messages=[question, *others], **whole)["ids"]
        seen, wanted = (
            "".join(oracle.call("template.spell", path=path, ids=ids)).rstrip("\n") for ids in (item["ids"], right)
        )
        expect("text", seen, wanted)


@rule("data.column-keys", source=DATA_DOCS)
@cases(key=("prompt_key", "messages_key"))
def column_keys(backend: Backend, files: Workspace, key: str) -> None:
    """A dataset reads the column that the config names, also where one with the default name lies beside it.

    Files often hold a raw and a cleaned form of each prompt.
    """
    path, default = files.checkpoint("llama"), key.removesuffix("_key")
    wanted, other = (
        answered([], opening)[: None if key == "messages_key" else -1] for opening in ("user", "system user")
    )

    def read(stored: dict[str, Any], **data: Any) -> Any:
        if key == "prompt_key":
            return prompts(backend, path, [parquet({**stored, "data_source": "any"})], **data)
        config = {f"data.{name}": value for name, value in data.items()}
        return backend.call(SftDataset(model=path, files=[parquet(stored)], config=config))

    right = read({default: wanted})
    expect("row", read({default: other, "cleaned": wanted}, **{key: "cleaned"}), right)
    require(read({default: other}) != right, "two different rows read alike", expected="another row", observed=right)


@rule("data.max-samples", source=DATA_DOCS)
@cases(shuffle=("false", "true"))
def max_samples(backend: Backend, files: Workspace, shuffle: str) -> None:
    """`train_max_samples` keeps that many distinct rows: the first ones, unless `shuffle` is set.

    Drawn with replacement, a subset holds some rows twice.
    """
    path, stored = files.checkpoint("llama"), [parquet(*(row(str(number)) for number in range(10)))]
    everything = prompts(backend, path, stored)
    expect("number of rows", len(everything), 10)
    chosen = [
        everything.index(ids)
        for ids in prompts(backend, path, stored, train_max_samples=8, shuffle=shuffle == "true", seed=1)
    ]
    expect("rows", len(set(chosen)) if shuffle == "true" else chosen, 8 if shuffle == "true" else list(range(8)))
    expect("number of rows", len(chosen), 8)


@rule("data.nothing-left", source="An empty dataset has no honest output but none")
def nothing_left(backend: Backend, files: Workspace) -> None:
    """When the filter leaves no row, the dataset is empty or refuses.

    It must not fall back on the rows that it was told to drop.
    """
    path, stored = files.checkpoint("llama"), [parquet(row("0123456789"))]
    expect("number of rows without the filter", len(prompts(backend, path, stored)), 1)
    asked = request(path, stored, filter_overlong_prompts=True, max_prompt_length=4)
    reply = backend.attempt(
        asked, control=request(path, stored), cause=r"empty|no rows?\b|length|filter|num_samples|size 0"
    )
    expect("rows that are left", [] if reply.refusal else reply.answer, [])


@rule("data.sft-limit", source=DATA_DOCS)
@cases(truncation=("fits", "error", "left", "right"))
def sft_limit(backend: Backend, files: Workspace, truncation: str) -> None:
    """An SFT row of exactly `max_length` tokens is whole. A longer one is refused, or cut as `data.truncation` says.

    Cut on the right where the left was asked for, a row loses its answer.
    """
    path, messages = files.checkpoint("llama"), answered(["user", "user"], "system user")
    (whole,) = backend.call(sft_row(path, messages, {}))
    limit = len(whole["ids"]) - (0 if truncation == "fits" else 3)
    asked = sft_row(path, messages, {}, max_length=limit, truncation=truncation.replace("fits", "error"))
    if truncation == "error":
        refusal = backend.attempt(asked, control=sft_row(path, messages, {}), cause=TOO_LONG).refusal
        require(refusal, "an overlong row was accepted", expected="a refusal", observed="a row")
        return
    kept = slice(-limit, None) if truncation == "left" else slice(limit)
    (cut,) = backend.call(asked)
    expect("ids and mask", [cut["ids"], cut["mask"]], [whole["ids"][kept], whole["mask"][kept]])
