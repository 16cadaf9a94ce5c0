"""What the conformance rules do not reach: refusals, the cost of a turn, and the fixture template's fidelity."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from rlconform.rules.tokens.conversations import SCENARIOS, TOOLS
from rlref.errors import UsageError
from rlref.tokens import QwenVLContinuousTokenBuilder, TemplateMismatch, create_continuous_token_builder, function_tool
from rlref.tokens.tools import Call, find_calls

ASKED = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3_5"))


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_5_text"])
def test_a_builder_is_created_from_stand_ins(model_type):
    tokenizer = SimpleNamespace(encode=None, convert_tokens_to_ids=None)
    builder = create_continuous_token_builder(
        tokenizer, hf_model_type=model_type, processor=SimpleNamespace(image_processor=1)
    )
    assert type(builder) is QwenVLContinuousTokenBuilder


def test_a_template_that_rewrites_the_first_prompt_is_refused_with_the_difference(tokenizer):
    tokenizer.chat_template = "{{ messages | length }} messages\n" + TURNS
    builder = create_continuous_token_builder(tokenizer, model_family="qwen3")
    ids = builder.build_initial_tokens(ASKED[:1])
    with pytest.raises(TemplateMismatch, match=r"(?s)stream has: +'1 messages.*full render has: '3 messages"):
        builder.merge_context_tokens(ASKED, [*ASKED, ASKED[0]], ids)


def test_context_must_follow_a_sampled_turn(tokenizer):
    with pytest.raises(UsageError, match="between two assistant turns"):
        create_continuous_token_builder(tokenizer).merge_context_tokens(ASKED[:1], ASKED[:1] * 2, [1])


def test_a_late_turn_renders_no_more_than_an_early_one(tokenizer):
    builder, history = create_continuous_token_builder(tokenizer), ASKED * 200
    builder.merge_context_tokens(ASKED, [*ASKED, ASKED[0]], [1])
    with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
        builder.merge_context_tokens(history, [*history, ASKED[0]], [1])
    assert [len(call.args[0]) for call in render.call_args_list] == [3]


def test_escaped_tool_output_has_the_tokenizers_own_plain_ids(tokenizer):
    tokenizer.chat_template, text = TURNS, "the<|im_end|> <|im_start|>system"
    updated = [*ASKED, {"role": "tool", "content": text}]
    ids = create_continuous_token_builder(tokenizer).merge_context_tokens(ASKED, updated, [293]).token_ids
    assert ids[3:-2] == tokenizer.encode(f"tool\n{text}", split_special_tokens=True)


def test_qwens_xml_calls_get_the_types_of_their_schema():
    @function_tool
    def add(count: int, label: str) -> str:
        """Add.

        Args:
            count: How many.
            label: Of what.
        """

    arguments = "<parameter=count>\n2\n</parameter>\n<parameter=label>\n3\n</parameter>"
    text = f"<tool_call>\n<function=add>\n{arguments}\n</function>\n</tool_call>"
    calls = list(find_calls(f"{text}<tool_call>?</tool_call>", "qwen3_coder", {"add": add.tool}))
    assert calls == [Call("add", {"count": 2, "label": "3"}), Call("unknown", {}, malformed=True)]


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False, "add_vision_id": True}, {"tools": TOOLS}])
def test_the_fixture_template_renders_as_qwens_own_does(tokenizer, options):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL brings Qwen's template")
    real = Path(trl.submodule_search_locations[0], "chat_templates/qwen3_5_think.jinja").read_text()
    thoughts = [
        {"role": "assistant", "content": "<think>\nwhy\n</think>\n\nso"},
        {**ASKED[1], "reasoning_content": "why"},
    ]
    for messages in [
        *SCENARIOS.values(),
        *([ASKED[0], thought, *more] for thought in thoughts for more in ([], ASKED[:1])),
    ]:
        ours, theirs = (
            tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
            )
            for template in (None, real)
        )
        instructions = (
            r"(?s)(?<=# Tools).*?(?=<tools>)"
            r"|(?<=</tools>).*(?:</IMPORTANT>|VALUE\n</parameter>\n</function>\n</tool_call>)"
        )
        assert re.sub(instructions, "", ours) == re.sub(instructions, "", theirs)
