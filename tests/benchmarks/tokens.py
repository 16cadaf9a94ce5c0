"""Appending a tool result of 200 tokens, against verl: Qwen3.5's own template, 8 tools, SmolLM2's vocabulary."""

import sys
from functools import partial
from pathlib import Path

from timing import compare
from transformers import AutoTokenizer
from verl.utils.tokenizer import continuous_token_wiring

from rlconform.rules.tokens.conversations import tool_schema
from rlref import tokens

sys.path.append(str(Path(__file__).parents[1] / "stacks"))
from releases import source

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
tokenizer.chat_template = (source("trl-1.20") / "trl/chat_templates/qwen3_5_think.jinja").read_text()
tools = [tool_schema(f"tool_{number}", query="string", limit="integer", language="string") for number in range(8)]
result = tokenizer.decode(tokenizer.encode("The quick brown fox jumps over the lazy dog, 12 times. " * 30)[:200])
call = {"id": "call00000", "type": "function", "function": {"name": "tool_0", "arguments": {"query": "foxes"}}}

for turn in (2, 200):
    messages = [{"role": "user", "content": "Find the foxes."}]
    for _ in range(turn):
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    ids = [*tokenizer.encode(result) * turn, tokenizer.eos_token_id]
    builders = (
        module.create_continuous_token_builder(tokenizer, hf_model_type="qwen3_5")
        for module in (tokens, continuous_token_wiring)
    )
    ours, theirs = (
        partial(builder.merge_context_tokens, messages[:-1], messages, ids, tools=tools) for builder in builders
    )
    assert ours().token_ids == theirs().token_ids
    compare(f"turn {turn}", ours, theirs, repeats=200)
