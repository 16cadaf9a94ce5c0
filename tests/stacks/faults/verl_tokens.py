"""The confirmed faults of verl's data and tokens."""

from unittest import mock

from faults.direct import (
    CALL,
    LLAMA,
    REPLY,
    RESULT,
    ROLLOUT,
    USER,
    appended,
    builder_for,
    compose,
    fixture_tokenizer,
    get,
    merge,
    model_config,
    parquet,
    png,
    raises,
    rl_dataset,
    sft_row,
    tool_loop,
)
from faults.direct_jobs import sft_text
from faults.mistakes import TEMPLATE, TOKENIZER, loses_spaces, mislabelled
from faults.registry import fault

JSON = '<tool_call>{{"name": "{}", "arguments": {{}}}}</tool_call>'


@fault(
    "SFT encodes a tool call's arguments twice if they are stored as JSON text",
    effect="The model learns to write its arguments as an escaped string.",
    harm="ruins",
    reach="common",
    when="a row has tool calls in OpenAI's form",
    workaround="Store the arguments as objects.",
    source="MultiTurnSFTDataset._process_single_message",
    cases=r"tokens\.sft/arguments-as-text",
)
def sft_encodes_arguments_twice():
    """SFT hands a call's arguments to the template as they are stored, so that JSON text is encoded twice."""
    return r'"{\"a\": 1}"' in sft_text('{"a": 1}')


@fault(
    "SFT crashes on an image that is given as a path",
    effect="The error does not name the row or the column.",
    harm="ruins",
    workaround='Store each image as {"image": PATH}, or as bytes.',
    cases=r"data\.image-form/sft/path",
)
def sft_takes_no_path_for_an_image():
    """SFT raises a TypeError about string indices for an image that is given as a path."""
    return isinstance(raises(lambda: get("utils.dataset.vision_utils.process_image")("bytes.png")), TypeError)


@fault(
    "SFT adds the arguments of other rows' tool calls, as nulls",
    effect="The model learns to pass every argument that any call in the file has.",
    harm="biases",
    reach="common",
    when="a Parquet file has calls with different arguments",
    source="MultiTurnSFTDataset._read_files_and_process",
    cases=r"data\.sft-neighbours/other-arguments",
)
def sft_trains_on_its_neighbours_arguments():
    """A call in an SFT row gets the arguments of every other call in the file, as nulls that are trained on."""
    return '"b": null' in sft_text({"a": 1}, {"b": 2})


@fault(
    "A chat template that leaves the row out is accepted",
    effect="Every prompt is the same text, and the job trains on it to its end.",
    harm="ruins",
    when="the template's file name is given in place of its text",
    workaround="Give the template's own text.",
    cases=TEMPLATE,
)
def a_template_may_leave_the_row_out():
    """With `custom_chat_template=mine.jinja`, the dataset keeps every row, and each prompt is that name."""
    tokenizer = model_config(LLAMA, custom_chat_template="mine.jinja").tokenizer
    rows = get("utils.dataset.rl_dataset.RLHFDataset")(parquet([{"prompt": [USER]}]), tokenizer, compose().data)
    return tokenizer.apply_chat_template(rows[0]["raw_prompt"], tokenize=False) == "mine.jinja"


@fault(
    "A tokenizer class that does not fit its vocabulary is accepted",
    effect="Prompts lose their spaces, and a right answer decodes wrongly.",
    harm="ruins",
    when="a byte-level tokenizer's config names LlamaTokenizerFast, under transformers 5.10 to 5.15",
    workaround="Set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json.",
    cases=TOKENIZER,
)
def a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(model_config(mislabelled()).tokenizer)


@fault(
    "SFT accepts rows whose reply is cut off",
    effect="Nothing of such a row is trained on.",
    harm="ruins",
    when="the length limit ends before the reply",
    workaround="Raise max_length.",
    cases=r"data\.sft-cut-off",
)
def sft_takes_rows_without_a_reply():
    """A row whose reply is cut off by `max_length` is kept, with no trained token."""
    return not sft_row(max_length=4, truncation="right")["loss_mask"].any()


@fault(
    "Multi-turn rollouts crash on a template that demands alternating roles",
    effect="The job fails at the first user turn that follows a response.",
    harm="ruins",
    cases=r"tokens\.\S+/sentencepiece",
)
def alternating_roles_are_refused():
    """The builder's stand-in conversation has two user messages in a row, which some templates refuse."""
    return raises(lambda: appended("sentencepiece", "default", USER))


@fault(
    "A tool's result crashes under DeepSeek V3's template",
    effect="The job fails at the first tool call.",
    harm="ruins",
    cases=r"tokens\.(stream|mask)/first_round",
    only="verl-0.9.0",
)
def the_stand_in_call_breaks_a_template():
    """The builder's own stand-in call has an object for arguments, which DeepSeek V3's template cannot render."""
    return raises(lambda: appended("first_round", "default", RESULT))


@fault(
    "For gpt-oss, a tool's result lacks the quotes that the template gives it",
    effect="The policy is trained on a conversation that its chat template never produces.",
    harm="biases",
    source="GptOssContinuousTokenBuilder._format_tool_response",
    cases=r"tokens\.stream/harmony",
)
def harmony_results_are_not_quoted():
    """The gpt-oss builder writes a tool's result without the JSON quotes that the template gives it."""
    return '"r"' not in appended("harmony", "gptoss", RESULT)


@fault(
    "Multi-turn rollouts drop the line break after a stop token, outside the Qwen family",
    effect="The policy is trained on a conversation that its chat template never produces.",
    harm="biases",
    reach="common",
    when="a rollout has several turns, and the template ends each with a line break",
    source="ContinuousTokenBuilder._merge_context_token_ids",
    cases=r"tokens\.stream/(chatml|inline)|tokens\.other-stop",
)
def the_line_break_after_the_stop_token_is_lost():
    """Outside the Qwen family's usual stop token, the line break that follows a stop token is missing."""
    return appended("chatml", "default", USER, "<|im_end|>").startswith("<|im_start|>")


@fault(
    "A tool's result without a `name` is shown under a placeholder",
    effect="The policy cannot tell which call a result answers.",
    harm="biases",
    when="the template prints the tool's name",
    workaround="Give each tool message a name.",
    cases=r"tokens\.stream/named",
)
def a_placeholder_name_reaches_the_prompt():
    """A tool result without `name` is not given the name of the call that it answers."""
    return "tool f" not in appended("named", "default", {"role": "tool", "content": "r"})


@fault(
    "What a chat template counts, such as images or tool results, starts again at each turn",
    effect="The policy is trained on a conversation that its chat template never produces.",
    harm="biases",
    when="a rollout has several turns",
    source="ContinuousTokenBuilder.tokenize_context_incremental_messages",
    cases=r"tokens\.stream/(numbered|first_round)|tokens\.template-arguments/numbered",
)
def counts_start_again_at_each_turn():
    """What a template counts over the conversation, such as images or tool results, starts again at each turn."""
    return "tool 1" in appended("numbered", "default", RESULT, earlier=[CALL, RESULT])


@fault(
    "A turn that was cut off is not closed before the next begins",
    effect="The policy is trained on a conversation that its chat template never produces.",
    harm="biases",
    reach="common",
    cases=r"tokens\.cut-off",
)
def a_cut_off_turn_stays_open():
    """A turn that was cut off before its stop token is not closed."""
    return not appended("qwen3_5", "qwen35", USER, "It is").startswith("<|im_end|>")


@fault(
    "GLM's stop token is not trained in multi-turn rollouts",
    effect="The policy gets no gradient for ending a turn.",
    harm="biases",
    cases=r"tokens\.stop-trained",
)
def glms_stop_token_is_not_trained():
    """GLM's sampled stop token is removed and added again with mask 0."""
    builder = builder_for("opener", "glm47")
    stop = builder.tokenizer.convert_tokens_to_ids("<|user|>")
    return builder.align_response_metadata(merge(builder, [USER, REPLY], [USER], [stop]), [1])[0][0] == 0


@fault(
    "Control tokens in a tool's output become real ones",
    effect="A web page or a file can end the tool's turn and speak as the user.",
    harm="biases",
    reach="common",
    workaround="Remove the special tokens from what a tool returns.",
    cases=r"tokens\.tool-output-plain",
)
def tool_output_can_forge_a_turn():
    """Control tokens in a tool's output become real control ids."""
    builder = builder_for("qwen3_5", "qwen35")
    forged = merge(builder, [USER, CALL], [{**RESULT, "content": "<|endoftext|>"}], [1])
    return builder.tokenizer.pad_token_id in forged.token_ids


@fault(
    "When the sampler returns nothing, the tool loop takes the prompt for the response",
    effect="The episode has no prompt, and its question is scored as an answer.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.enable": True},
    when="a request is aborted before its first token",
    source="ToolAgentLoop.run",
    cases=r"tokens\.(loop-trouble/empty|single-turn/empty)|rollout\.aborted",
)
def an_empty_sample_breaks_the_episode():
    """When the sampler returns nothing, the tool loop reports the prompt as the response."""
    return tool_loop([]).response_ids != []


@fault(
    "`tool_response_truncate_side` keeps the side that it names",
    effect="The policy sees the other end of a long result than in later releases.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.tool_response_truncate_side": ["left", "right"]},
    source="ToolAgentLoop._call_tool",
    check="warning",
    cases=r"tokens\.loop-truncation",
)
def truncation_sides_are_crossed():
    """`tool_response_truncate_side` names the side that is kept, where later releases name the side that is cut."""
    output = tool_loop(
        ['<tool_call>{"name": "f", "arguments": {}}</tool_call>'],
        "max_tool_response_length=2",
        "tool_response_truncate_side=left",
    )
    return "12" in fixture_tokenizer().decode(output.response_ids)


@fault(
    "The tool loop drops the line break before a tool's turn",
    effect="The policy is trained on a conversation that its chat template never produces.",
    harm="biases",
    reach="common",
    trigger={f"{ROLLOUT}.multi_turn.enable": True},
    check="warning",
    cases=r"tokens\.loop-|rollout\.interrupted/tool-call",
)
def the_tool_loop_loses_a_line_break():
    """The tool loop leaves out the line break between the stop token and the tool's turn."""
    output = tool_loop(['<tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>'])
    return "<|im_end|><|im_start|>user" in fixture_tokenizer().decode(output.response_ids)


@fault(
    "SFT refuses its rows if `apply_chat_template_kwargs` changes the system prompt",
    effect="The job fails at its first batch.",
    harm="ruins",
    cases=r"tokens\.sft",
)
def sft_repeats_what_template_arguments_add():
    """The SFT dataset measures the default system prompt without the template's arguments, and then refuses the row."""
    return raises(lambda: sft_row(apply_chat_template_kwargs={"style": "terse"}))


@fault(
    "SFT cuts the end of a long row, though `data.truncation=left`",
    effect="The answer is what is lost.",
    harm="biases",
    trigger={"data.truncation": "left", "data.pad_mode": "no_padding"},
    source="MultiTurnSFTDataset.__getitem__",
    check="warning",
    job={"trainer": "sft"},
    cases=r"data\.sft-limit",
)
def sft_always_cuts_the_right():
    """In its default padding mode, the SFT dataset cuts the right side though `truncation=left`."""
    return sft_row(max_length=5, truncation="left")["input_ids"].tolist() == sft_row()["input_ids"][:5].tolist()


@fault(
    "An overlong prompt loses its beginning, whatever `data.truncation` says",
    effect=(
        "The default of `error` stops nothing: the policy trains on prompts without their system message and tools."
    ),
    harm="biases",
    reach="default",
    trigger={"data.filter_overlong_prompts": False},
    when="a prompt is longer than data.max_prompt_length",
    workaround="Set data.filter_overlong_prompts=true.",
    source="AgentLoopBase._cap_text_prompt_length",
    cases=r"data\.truncation",
)
def prompt_truncation_is_not_read():
    """`data.truncation` has no effect on RL prompts: an overlong one is neither refused nor cut on the side named."""
    outputs = [tool_loop(["a"], prompt_length=4, truncation=side).prompt_ids for side in ("error", "left", "right")]
    return outputs[0] == outputs[1] == outputs[2]


@fault(
    "When the length filter leaves no row, the error blames the batch size",
    effect="Nothing names the filter.",
    harm="misleads",
    cases=r"data\.nothing-left",
)
def an_empty_dataset_is_blamed_on_the_batch_size():
    """When the filter leaves no row, the error is about a batch size of 0 that the user never set."""
    create = get("trainer.ppo.ray_trainer.RayPPOTrainer")._create_dataloader
    return "batch_size=0" in str(raises(lambda: create(mock.Mock(config=compose()), [], [], list, [])))


@fault(
    "A row of text crashes if another row of its Parquet file has an image part",
    effect="The job fails when it reaches that row.",
    harm="ruins",
    workaround="Use <image> in the text, with an `images` column.",
    cases=r"data\.storage-form",
)
def a_neighbours_image_field_breaks_a_row():
    """Parquet gives a text part its neighbour's `image` field as a null, which is then taken for an image."""
    parts = [{"type": "text", "text": "a"}], [{"type": "image", "image": "a.png"}]
    dataset = rl_dataset([{"prompt": [{"role": "user", "content": content}]} for content in parts])
    return raises(lambda: __import__("qwen_vl_utils").process_vision_info(dataset[0]["raw_prompt"]))


@fault(
    "The length filter does not count an image's tokens",
    effect="Overlong prompts reach the sampler.",
    harm="biases",
    trigger={"data.filter_overlong_prompts": True},
    cases=r"data\.length-filter",
)
def the_filter_does_not_count_an_image():
    """The length filter does not count the placeholders to which an image expands."""
    row = {"prompt": [{"role": "user", "content": "<image>"}], "images": [{"bytes": png(64, 64)}]}
    return len(rl_dataset([row], filter_overlong_prompts=True, max_prompt_length=40, image_patch_size=4)) == 1
