"""What the conformance rules do not reach: refusals, the cost of a turn, and the fixture template's fidelity."""

import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from rlconform.rules.tokens.conversations import SCENARIOS, TOOLS, conversation
from rlref.errors import UsageError
from rlref.tokens import QwenVLContinuousTokenBuilder, TemplateMismatch, create_continuous_token_builder, function_tool
from rlref.tokens.calls import Call, find_calls
from rlref.tokens.tools import FunctionTool, run_call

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
    builder.merge_context_tokens(ASKED * 10, [*ASKED * 10, ASKED[0]], [1])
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


A, B = (f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in "AB")


@pytest.mark.parametrize(
    "text",
    [
        f"<think>I could {A}, but no.</think>{B}",
        f"I could {A}, but no.</think>{B}",
        f"<think>I will write <tool_call></think>{B}<think>Or {A}",
        f"Next comes a <tool_call>: {B}",
        '<tool_call>{"name": "B", "arguments": {"text": "<think> </think> </think>"}}</tool_call>',
    ],
)
def test_a_call_inside_a_thought_is_not_run(text):
    assert [call.name for call in find_calls(text, "hermes", {})] == ["B"]


def any_of(*types):
    return {"anyOf": [{"type": kind} for kind in types]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (any_of("integer", "null"), "3", 3),
        (any_of("integer", "null"), "None", None),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"type": "string", "nullable": True}, "null", None),
        (any_of("string", "null"), "true", "true"),
        (any_of("string", "number"), "1.10", "1.10"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "[true]", [True]),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Place"}, '{"city": "Oslo"}', {"city": "Oslo"}),
    ],
)
def test_an_xml_argument_has_a_type_that_its_schema_admits(schema, text, value):
    tool = SimpleNamespace(schema={"function": {"parameters": {"properties": {"x": schema}}}})
    sample = f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    (call,) = find_calls(sample, "qwen3_coder", {"f": tool})
    assert repr(call.arguments["x"]) == repr(value)


def test_a_tool_that_exits_or_changes_its_arguments_harms_nothing():
    call = Call("f", {"items": [1]})
    text, _ = run_call(call, {"f": FunctionTool(lambda items: sys.exit(items.pop()), {})})
    assert (text, call.arguments) == ("Error: SystemExit: 1", {"items": [1]})


def stream_of(builder, messages, tools):
    """Each reply is sampled as the template renders it."""
    ids, render = builder.build_initial_tokens(messages[:1], tools=tools), builder.tokenizer.apply_chat_template
    for end in range(2, len(messages), 2):
        so_far = builder.tokenizer.decode(ids)
        reply = render(messages[:end], tools=tools, tokenize=False).removeprefix(so_far).rstrip("\n")
        ids += builder.tokenizer.encode(reply, add_special_tokens=False)
        ids = builder.merge_context_tokens(messages[:end], messages[: end + 1], ids, tools=tools).token_ids
    return builder.tokenizer.decode(ids)


PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
BY_ID = (
    "{% set seen = namespace(ids=[]) %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}"
    "{% set seen.ids = seen.ids + [call.id] %}{% endfor %}"
    "{% if m.role == 'tool' %} #{{ seen.ids.index(m.tool_call_id) }}{% endif %}<|im_end|>\n{% endfor %}"
)
THINKS_IF = TURNS.replace("{{ m.content }}", "{% if m.role == 'assistant' and WHEN %}<think>{% endif %}{{ m.content }}")
THINKS_IF += PROMPT.replace("{% endif %}", "{% if WHEN %}<think>{% endif %}{% endif %}")


@pytest.mark.parametrize("rounds", [3, 12])
@pytest.mark.parametrize(
    "template",
    [
        BY_ID + PROMPT,
        THINKS_IF.replace("WHEN", "(tools or []) | length > 1"),
        THINKS_IF.replace("WHEN", "'hard' in messages[0].content"),
        "{{ tools | map(attribute='function') | map(attribute='name') | join }}{{ tools[0].type.upper() }}"
        + TURNS
        + PROMPT,
    ],
    ids=["numbers by id", "counts the tools", "reads the question", "needs tools"],
)
def test_each_row_gets_its_own_full_render_whichever_came_before(tokenizer, template, rounds):
    tokenizer.chat_template = template
    builder = create_continuous_token_builder(tokenizer, model_family="qwen3")
    for question, tools in (("", TOOLS[:1]), ("hard", TOOLS), ("", TOOLS[:1])):
        messages = conversation(["tool"] * rounds, [question])
        whole = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
        assert stream_of(builder, messages, tools) == whole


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
