"""TRL's prompts, its tool loop and its SFT rows."""

import copy
from collections.abc import Callable
from typing import Any

from rlconform.backends.keys import chosen, translated
from rlconform.backends.scripted import run_tool
from rlconform.backends.trl.rows import dataset_of
from rlconform.backends.trl.settings import PLAIN, section
from rlconform.backends.trl.trainers import Trainers, script_sampler
from rlconform.oracles.media import summarise, with_pictures
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.settings import ROLLOUT
from rlconform.protocol.tokens import Call, Episode, Message, Sampled, StoredRows, Stream, ToolSchema

RESPONSE_TEMPLATES = {"hermes": "qwen3", "qwen3_coder": "qwen3_5", "glm": "glm4moe", "gemma4": "gemma4"}
OPENINGS = {"glm": "<|assistant|>\n", "gemma4": "<|turn>model\n"}


def _response_template(format: str) -> Any:
    from trl import chat_template_utils

    return copy.deepcopy(getattr(chat_template_utils, f"{chosen(format, RESPONSE_TEMPLATES)}_template"))


def parsing_calls(processor: Any, format: str = "hermes") -> Any:
    """TRL knows no fixture's template. The scripted samples do not close the thought that one opens.

    Given ids, transformers knows a call only by its own token, and those samples spell that out.
    """
    tokenizer, template = getattr(processor, "tokenizer", processor), _response_template(format)
    del template["fields"]["reasoning_content"]
    parse, tokenizer.response_template = tokenizer.parse_response, template
    tokenizer.parse_response = lambda ids, prefix, **others: parse(
        tokenizer.decode(ids), prefix=tokenizer.decode(prefix).removesuffix("<think>\n"), **others
    )
    return processor


def as_function(schema: ToolSchema) -> Callable[..., Any]:
    """TRL writes a tool's schema from its signature and its docstring."""
    about = schema["function"]

    def tool(text: str) -> Any:
        result = run_tool(about["name"], text)
        return result if isinstance(result, str) else [{"type": "image", "image": result}]

    tool.__name__, tool.__annotations__ = about["name"], {"text": str}
    tool.__doc__ = (
        f"{about['description']}\n\nArgs:\n    text: {about['parameters']['properties']['text']['description']}"
    )
    return tool


class Tokens(Trainers):
    def _processor(self, model: str) -> Any:
        from transformers import AutoProcessor

        return self.once(model, lambda: AutoProcessor.from_pretrained(model, padding_side="left"))

    def build_tokens(
        self,
        model: str,
        vision: bool,
        messages: list[Message],
        tools: Any,
        template_arguments: Any,
        samples: Any,
        stop_token_ids: Any,
        **_: Any,
    ) -> Stream:
        """The two functions from which GRPO's tool loop puts its stream together."""
        from trl.chat_template_utils import get_training_chat_template, is_chat_template_prefix_preserving

        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        contexts = [
            messages[start + 1 : end] for start, end in zip(replies, [*replies[1:], len(messages)], strict=False)
        ]
        results = [message for context in contexts for message in context]
        if any(m["role"] != "tool" or "name" not in m for m in results):
            raise Unsupported("TRL's loop appends only the results of tools, each with its name")
        if any(isinstance(m["content"], list) for m in messages):
            raise NotAdapted("TRL makes the features of images only in a whole rollout")
        trainer, processor = copy.copy(self.once("tokens", lambda: self.trainer("GRPO"))), self._processor(model)
        if tools and not is_chat_template_prefix_preserving(processor):  # As the trainer does when it is given tools.
            try:
                trainer.chat_template = get_training_chat_template(processor)
            except ValueError as error:
                raise Unsupported("TRL refuses at its start to run tools with this template") from error
        vars(trainer).update(
            processing_class=processor, _tokenizer=getattr(processor, "tokenizer", processor), _is_vlm=vision
        )
        vars(trainer).update(tools=tools, chat_template_kwargs=template_arguments, eos_token_ids=stop_token_ids)
        ids = list(map(int, trainer._tokenize_prompts([messages[: replies[0]] if replies else messages])[0][0]))
        for sample, context in zip(samples, contexts, strict=True):
            ids += sample["ids"] + list(map(int, trainer._get_tool_suffix_ids(context)))
        return {"ids": ids, "mask": []}

    def parse_calls(self, model: str, format: str, text: str, tools: list[ToolSchema]) -> list[Call]:
        from trl.chat_template_utils import parse_response

        tokenizer = copy.copy(self._processor(model))
        tokenizer.response_template = _response_template(format)
        opening = OPENINGS.get(format, "<|im_start|>assistant\n")
        prefix, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (opening, text))
        calls = parse_response(tokenizer, ids, prefix=prefix, tools=tools).get("tool_calls") or []
        return [call["function"] for call in calls]

    def rollout(
        self,
        model: str,
        tools: list[ToolSchema],
        samples: list[Sampled],
        config: Settings,
        prompts: list[list[Message]] | None = None,
        files: list[StoredRows] | None = None,
    ) -> list[Episode]:
        keys, processor = dict(config), copy.deepcopy(self._processor(model))
        loop = section(keys, f"{ROLLOUT}.multi_turn", ("format", "max_parallel_calls"))
        if loop.get("max_parallel_calls") == 1:
            raise Unsupported("TRL runs every call of a turn")
        template_arguments = section(keys, "data.apply_chat_template_kwargs")
        arguments = {"chat_template_kwargs": template_arguments, **translated(keys, PLAIN)}
        if tools:
            parsing_calls(processor, loop.get("format", "hermes"))
        parts = {"processing_class": processor, "tools": list(map(as_function, tools))}
        arguments |= {"num_generations": 2, "per_device_train_batch_size": 2}
        rows = dataset_of(files) if files else [{"prompt": prompt} for prompt in with_pictures(prompts)]
        trainer = self.trainer("GRPO", model, None, parts, **arguments)
        return [_episode(trainer, row, samples) for row in rows]

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        keys, (file,) = dict(config), files
        if keys.pop("data.truncation", "right") == "error":
            raise Unsupported("TRL always cuts an overlong row")
        about = {"chat_template_kwargs": keys.pop("data.apply_chat_template_kwargs", {}) or None}
        arguments = translated(keys, {"data.max_length": "max_length"})
        rows = [
            {"messages": row["messages"], **{key: row[key] for key in row.keys() & {"images", "tools"}}}
            for row in file["rows"]
        ]
        if len(rows) == 1:  # Its mask is asked for.
            *prompt, reply = rows[0].pop("messages")
            if any(message["role"] == "assistant" for message in prompt):
                raise Unsupported("without markers in its template, TRL trains on the last reply or on every token")
            rows[0] |= {"prompt": prompt, "completion": [reply], **(about if about["chat_template_kwargs"] else {})}
        trainer = self.trainer("SFT", model, dataset_of([{**file, "rows": rows}]), **arguments)
        batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
        return [
            {"ids": batch["input_ids"][0], "mask": (batch["labels"][0] != -100).long(), "features": summarise(batch)}
            for batch in batches
        ]


def _episode(trainer: Any, row: dict[str, Any], samples: list[Sampled]) -> Episode:
    """The first of a group of two, whose members take each turn together."""
    from trl.trainer.utils import split_pixel_values_by_grid

    saw: list[list[int]] = []

    def respond(ids: list[int], _: Any) -> tuple[list[int], list[float]]:
        sample = samples[len(saw) // 2]
        saw.append(ids)
        return sample["ids"], sample["log_probs"]

    script_sampler(trainer, respond)
    batch = trainer._generate_and_score_completions([{**row, "score": 0.0} for _ in range(2)])
    first = {key: rows[0] for key, rows in split_pixel_values_by_grid(batch).items() if key != "num_items_in_batch"}
    return {
        "prompt": first["prompt_ids"],
        "response": first["completion_ids"],
        "mask": first["completion_mask"] * first.get("tool_mask", 1),
        "log_probs": first["sampling_per_token_logps"],
        "features": summarise(first),
        "sampler_saw": saw[::2],
    }
