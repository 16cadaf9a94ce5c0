"""The confirmed faults of verl's rollouts and rewards."""

import asyncio
import inspect
from importlib import import_module
from unittest import mock

from faults.direct import ROLLOUT, compose, fixture_tokenizer, get, raises, tensor
from faults.direct_jobs import calls_in, extras_in_a_batch, resumed_request, v1_trainer, what_the_reward_function_gets
from faults.registry import fault

XML = "<tool_call>\n<function=f>\n<parameter=value>\n{}\n</parameter>\n</function>\n</tool_call>"
JSON = '<tool_call>{{"name": "{}", "arguments": {{}}}}</tool_call>'
CALL_IN_XML = "<tool_call>\n<function=f>\n<parameter=value>\n{}\n</parameter>\n</function>\n</tool_call>"


@fault(
    "`data.reward_fn_key` has no effect",
    effect="The scorer is chosen by the column `data_source`.",
    harm="ruins",
    trigger={"data.reward_fn_key": "*"},
    workaround="Name the column data_source.",
    source="NaiveRewardManager.run_single",
    check="error",
    cases=r"reward\.arguments/\S+/source-key",
)
def reward_fn_key_is_ignored():
    """The reward managers read the column `data_source`, whatever `data.reward_fn_key` names."""
    return what_the_reward_function_gets("data.reward_fn_key=task")["data_source"] == "openai/gsm8k"


@fault(
    "`custom_reward_function.path` is accepted and ignored",
    effect="The policy is trained on the built-in scorer's rewards, and your function never runs.",
    harm="ruins",
    reach="common",
    trigger={"custom_reward_function.path": "*"},
    workaround="Set reward.custom_reward_function.path and reward.custom_reward_function.name.",
    source="get_custom_reward_fn",
    check="error",
    job={"own_module": False, "own_rewards": False},
    cases=r"reward\.arguments/\S+/older-key",
)
def the_older_reward_key_is_ignored():
    """`custom_reward_function.path` is still accepted outside of `reward`, and the built-in scorer runs."""
    older = import_module("importlib.util").find_spec("verl.trainer.main_ppo_sync")
    source = inspect.getsource(import_module("verl.trainer.main_ppo_sync" if older else "verl.trainer.main_ppo"))
    return "migrate_legacy" not in source and not what_the_reward_function_gets(key="custom_reward_function.path")


@fault(
    "The v1 trainer loses each sample whose reward is a `numpy.float32`",
    effect="The batch shrinks, and the job fails once none is left.",
    harm="ruins",
    reach="common",
    trigger={"trainer.use_v1": True},
    workaround="Return float(score) from the reward function.",
    cases=r"reward\.placement/v1/\S+/numpy",
    jobs=r"v1/reward=numpy$",
)
def v1_drops_a_numpy_score():
    """v1 cannot store a score of type `numpy.float32`, and loses each sample that has one."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    output = loop.AgentLoopOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], metrics={})
    output.reward_score = import_module("numpy").float32(0.5)
    return isinstance(raises(output.as_dict), TypeError)


@fault(
    "A reward's extra numbers are lost, or crash the v0 trainer, unless every row has them",
    effect="A metric that the first row lacks is missing, and a later row that lacks one raises KeyError.",
    harm="misleads",
    reach="common",
    trigger={"trainer.use_v1": False},
    when="the reward function returns different keys for different rows",
    workaround="Return the same keys for every row.",
    check="warning",
    job={"own_rewards": True},
    cases=r"reward\.extras/v0",
    jobs=r"v0/reward=some-extras$",
)
def the_first_row_decides_the_extra_keys():
    """v0 takes a reward's extra keys from the first row: others are lost, and a row without one raises KeyError."""
    lost = "format" not in extras_in_a_batch({}, {"format": 1})
    return lost and isinstance(raises(lambda: extras_in_a_batch({"format": 1}, {})), KeyError)


@fault(
    "The `qwen3_coder` parser changes some arguments of a tool call",
    effect=(
        "The tool gets None for the text `null`, and text for an array of booleans. A right call earns a wrong result."
    ),
    harm="biases",
    reach="common",
    trigger={f"{ROLLOUT}.multi_turn.format": "qwen3_coder"},
    source="Qwen3XMLToolParser._parse_xml_function_call",
    check="warning",
    cases=r"rollout\.call-arguments/qwen3_coder",
)
def the_xml_parser_misreads_values():
    """The `qwen3_coder` parser reads the text `null` as None, and arrays and nullable types as Python."""
    values = [
        calls_in("qwen3_coder", XML.format(text), kind) for text, kind in (("null", "string"), ("[true]", "array"))
    ]
    return values == [[("f", {"value": None})], [("f", {"value": "[true]"})]]


@fault(
    "The GLM, Seed and MiniMax parsers read a text argument as JSON",
    effect="A tool gets the number 1.1 for the text `1.10`, and code without its indentation.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.format": ["glm", "seed", "minimax"]},
    check="warning",
    cases=r"rollout\.call-arguments/(glm|seed|minimax)",
)
def parsers_ignore_the_schema():
    """The GLM, Seed and MiniMax parsers strip each value and read it as JSON, even where the schema says text."""
    texts = {
        "glm": "<tool_call>f\n<arg_key>value</arg_key><arg_value>1.10</arg_value></tool_call>",
        "seed": "<seed:tool_call><function=f><parameter=value>1.10</parameter></function></seed:tool_call>",
        "minimax": '<minimax:tool_call><invoke name="f"><parameter name="value">1.10</parameter></invoke>'
        "</minimax:tool_call>",
    }
    return all(calls_in(name, text) == [("f", {"value": 1.1})] for name, text in texts.items())


@fault(
    "The Gemma 4 parser cuts arrays, objects and long text short",
    effect="A right call earns a wrong result, and a tool with a dash in its name is never run.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.format": "gemma4"},
    source="Gemma4ToolParser._parse_arguments",
    check="warning",
    cases=r"rollout\.(call-arguments|calls)/gemma4",
)
def the_gemma_parser_reads_only_flat_values():
    """The Gemma 4 parser cuts arrays, objects and text of several lines short, and misses a name with a dash."""
    array, dashed = (f"<|tool_call>call:{call}<tool_call|>" for call in ("f{value:[1,2]}", "web-search{}"))
    return calls_in("gemma4", array, "array") == [("f", {"value": "[1"})] and not calls_in("gemma4", dashed)


@fault(
    "The Kimi parser misses a tool whose name has a dash, or contains another's",
    effect="A right call is answered as one of an unknown tool.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.format": "kimi"},
    workaround="Give the tools names without dashes, of which none contains another.",
    source="KimiToolParser._infer_tool_name",
    check="warning",
    cases=r"rollout\.calls/kimi",
)
def the_kimi_parser_guesses_the_name():
    """The Kimi parser guesses the tool from `functions.NAME:0`, and fails for a dash or a name within another."""
    call = "<|tool_call_begin|>functions.f_2:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    return calls_in("kimi", f"<|tool_calls_section_begin|>{call}", names=("f", "f_2")) == [("functions.f_2:0", {})]


@fault(
    "A tool call that the model only drafts in its thoughts is run",
    effect="Tools run that the policy did not ask for, and their results enter the episode.",
    harm="biases",
    reach="common",
    trigger={f"{ROLLOUT}.multi_turn.enable": True},
    when="the model writes a call inside <think>",
    check="warning",
    cases=r"rollout\.thought",
)
def a_call_in_a_thought_is_run():
    """The parsers find calls inside a thought too, and the tool loop runs them."""
    return len(calls_in("hermes", f"<think>{JSON.format('draft')}</think>{JSON.format('f')}")) == 2


@fault(
    "On the v1 trainer, a reward function crashes beside a reward model that shares the trainer's devices",
    effect="The job fails after its first rollout.",
    harm="ruins",
    trigger={
        "reward.reward_model.enable": True,
        "reward.reward_model.enable_resource_pool": False,
        "reward.custom_reward_function.path": "*",
        "trainer.use_v1": True,
    },
    workaround="Set trainer.use_v1=false, or reward.reward_model.enable_resource_pool=true.",
    check="error",
    cases=r"reward\.beside-a-model/v1/shared",
    raises="data_source",
    jobs=r"v1/judged=shared$",
)
def v1_scores_beside_a_model_without_the_row():
    """With a reward model on shared devices, v1 gives the reward managers only the prompt, and they raise KeyError."""
    torch, tensordict = map(import_module, ("torch", "tensordict"))
    ids = torch.nested.as_nested_tensor([tensor([60])], layout=torch.jagged)
    data = tensordict.TensorDict({"prompts": ids, "responses": ids, "raw_prompt": [[0]]}, 1)
    trainer = mock.MagicMock(**{"tokenizer.pad_token_id": 0, "_lengths_to_mask.return_value": tensor([[1]])})
    with mock.patch("transfer_queue.kv_batch_get", return_value=data) as fetch:
        raises(lambda: v1_trainer()._compute_reward_colocate(trainer, mock.MagicMock(__len__=lambda _: 1)))
    given = trainer.reward_loop_manager.compute_rm_score.call_args.args[0]
    return "data_source" not in [*fetch.call_args.kwargs["select_fields"], *given.non_tensor_batch]


@fault(
    "The v0 trainer accepts DAPO's group filter and ignores it",
    effect="Groups with no gradient stay in the batch.",
    harm="biases",
    reach="common",
    trigger={"algorithm.filter_groups.enable": True, "trainer.use_v1": False},
    workaround="Use the v1 trainer of verl 0.9.1, or the DAPO recipe's own entrypoint.",
    source="RayPPOTrainer.fit",
    check="error",
    job={"own_module": False},
    cases=r"reward\.group-filter/v0",
)
def v0_ignores_the_group_filter():
    """v0 accepts `algorithm.filter_groups`, and trains on every group."""
    config = compose("+algorithm.filter_groups={enable:true,metric:acc}")
    accepted = not raises(lambda: get("utils.config.validate_config")(config, False, False))
    return accepted and "filter_groups" not in inspect.getsource(import_module("verl.trainer.ppo.ray_trainer"))


@fault(
    "One aborted sample crashes the v0 trainer if the sampler's log-probabilities are kept",
    effect="The job fails at that step.",
    harm="ruins",
    trigger={f"{ROLLOUT}.calculate_log_probs": True, "trainer.use_v1": False},
    cases=r"rollout\.aborted/v0",
    raises="NoneType",
)
def an_aborted_sample_has_no_log_probs():
    """With `calculate_log_probs`, a sample without tokens has None for them, and v0 raises as it builds the batch."""
    return isinstance(raises(lambda: extras_in_a_batch({}, {}, log_probs=[tensor([[0.0]]), None])), TypeError)


@fault(
    "The v1 trainer crashes on an agent loop that leaves `num_turns` at its default",
    effect="The job fails at the end of its first step.",
    harm="ruins",
    trigger={"trainer.use_v1": True},
    workaround="Set num_turns in the loop's output.",
    cases=r"rollout\.agent-loop/v1/smallest",
    jobs=r"v1/loop=smallest$",
)
def v1_needs_more_of_an_agent_loop():
    """v1 drops the fields that an agent loop left at their defaults, such as `num_turns`, and then raises for them."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    output = loop.AgentLoopOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], metrics={})
    needed = 'pop("num_turns")' in inspect.getsource(v1_trainer()._compute_metrics)
    return needed and raises(lambda: output.as_dict()["num_turns"])


@fault(
    "The default tool format parses none of Qwen3.5's calls",
    effect="No tool is ever run, and nothing says so.",
    harm="ruins",
    when="the model is Qwen3.5, and has tools",
    workaround="Set actor_rollout_ref.rollout.multi_turn.format=qwen3_coder.",
    cases=r"rollout\.own-call",
)
def the_default_format_misses_qwen3_5_calls():
    """`multi_turn.format` is `hermes` for any model, and finds no call in what Qwen3.5's template writes."""
    call = "<tool_call>\n<function=f>\n<parameter=value>\non\n</parameter>\n</function>\n</tool_call>"
    default = compose().actor_rollout_ref.rollout.multi_turn.format
    return calls_in(default, call) == [] != calls_in("qwen3_coder", call)


@fault(
    "The scorers for maths ignore units",
    effect="5 cm is paid for where the answer is 5 m.",
    harm="biases",
    when="an answer has a unit",
    cases=r"reward\.near-miss",
)
def scorers_ignore_units():
    """The scorers for maths pay for 5 cm where the answer is 5 m."""
    score = get("utils.reward_score.default_compute_score")
    return score("lighteval/MATH", r"\boxed{5 \text{ cm}}", r"5 \text{ m}") == 1


@fault(
    "Geometry3K's reward for the form is never paid if the prompt opens the thought",
    effect="A perfect answer earns 0.9, and the form is not learnt.",
    harm="biases",
    when="the chat template ends its prompt in <think>",
    workaround="Score with a function of your own.",
    cases=r"reward\.opened-thought",
)
def the_form_needs_an_opening_tag():
    """Geometry3K's tenth for the form needs `<think>` in the response, though the prompt may have ended in it."""
    return get("utils.reward_score.default_compute_score")("hiyouga/geometry3k", r"x</think>\boxed{7}", "7") == 0.9


@fault(
    "The v1 trainer's validation crashes unless every row has a reward's extra numbers",
    effect="The job fails when it validates.",
    harm="ruins",
    trigger={"trainer.use_v1": True},
    workaround="Return the same keys for every row.",
    cases=r"reward\.extras/v1",
    raises="NoneType",
)
def v1_averages_a_missing_extra_number():
    """v1 fills in None for a row without one of a reward's extra numbers, and then takes the mean."""
    fills = "append(None)" in inspect.getsource(v1_trainer()._validate)
    average = get("trainer.ppo.metric_utils.process_validation_metrics")
    return fills and isinstance(raises(lambda: average(["s", "s"], ["a", "b"], {"format": [1, None]})), TypeError)


@fault(
    "DAPO's overlong buffer is refused for its length even when it is off",
    effect="The job fails as it starts its reward workers.",
    harm="ruins",
    trigger={"reward.reward_manager.name": "dapo"},
    workaround="Make the buffer's len no longer than max_resp_len.",
    cases=r"reward\.overlong/\S+/off-with-a-longer-buffer",
)
def a_buffer_that_is_off_is_still_checked():
    """DAPO's manager checks the buffer's length whether or not it is enabled."""
    config = compose("+reward.reward_kwargs={overlong_buffer_cfg:{enable:false,len:4096},max_resp_len:8}")
    manager = get("experimental.reward_loop.reward_manager.dapo.DAPORewardManager")
    return "max_resp_len must be larger" in str(raises(lambda: manager(config, fixture_tokenizer(), None)))


@fault(
    "Beside a reward model, a batch that `reward.num_workers` does not divide crashes",
    effect="The job fails at such a batch, which is often the last of a validation.",
    harm="ruins",
    trigger={"reward.reward_model.enable": True, "reward.reward_model.enable_resource_pool": False},
    workaround="Set reward.num_workers=1.",
    check="warning",
    cases=r"reward\.beside-a-model",
    raises="equal chunk",
)
def the_reward_workers_need_equal_shares():
    """The reward loop cuts a batch into one chunk for each worker, without padding it."""
    batch = get("protocol.DataProto").from_dict({"responses": tensor([[1]] * 6)})
    score = get("experimental.reward_loop.reward_loop.RewardLoopManager").compute_rm_score
    return "equal chunk" in str(raises(lambda: score(mock.Mock(reward_loop_workers=[None] * 4), batch)))


@fault(
    "The v1 trainer's validation crashes with a reward model that shares the trainer's devices",
    effect="The job fails when it validates.",
    harm="ruins",
    trigger={
        "reward.reward_model.enable": True,
        "reward.reward_model.enable_resource_pool": False,
        "trainer.use_v1": True,
    },
    workaround="Set reward.reward_model.enable_resource_pool=true.",
    check="error",
    cases=r"reward\.beside-a-model/v1",
    raises="missing 1 required positional argument",
)
def v1_cannot_score_beside_a_model():
    """v1 calls its method for a reward model on shared devices without one of that method's arguments."""
    trainer = v1_trainer()
    called = "self._compute_reward_colocate(batch)" in inspect.getsource(trainer._validate)
    return called and "metrics" in str(raises(lambda: trainer._compute_reward_colocate(mock.Mock(), mock.Mock())))


@fault(
    "The `qwen3_coder` parser runs a sampled argument as Python",
    effect="The policy can run any code in the rollout worker.",
    harm="ruins",
    reach="common",
    trigger={f"{ROLLOUT}.multi_turn.format": "qwen3_coder"},
    when="a tool has an array or an object for a parameter",
    source="Qwen3XMLToolParser._parse_xml_function_call",
    check="warning",
    cases=r"rollout\.no-evaluation/qwen3_coder",
)
def the_xml_parser_evaluates_arguments():
    """The `qwen3_coder` parser passes an array's text to `eval`."""
    return calls_in("qwen3_coder", CALL_IN_XML.format("len('abc')"), "array") == [("f", {"value": 3})]


@fault(
    "With `qwen3_coder`, one call that is cut off loses the turn's other calls",
    effect="Tools that were rightly called do not run.",
    harm="biases",
    trigger={f"{ROLLOUT}.multi_turn.format": "qwen3_coder"},
    source="Qwen3XMLToolParser._parse_xml_function_call",
    cases=r"rollout\.broken-call/qwen3_coder",
)
def a_broken_call_costs_the_others():
    """The `qwen3_coder` parser gives up on the whole turn when one call has no `>` after its name."""
    whole = CALL_IN_XML.format("a")
    return calls_in("qwen3_coder", whole) and not calls_in("qwen3_coder", f"{whole}<tool_call>\n<function=f")


@fault(
    "With routing replay, a tool episode that outgrows its budget crashes",
    effect="The job fails at that step.",
    harm="ruins",
    trigger={f"{ROLLOUT}.enable_rollout_routing_replay": True, f"{ROLLOUT}.multi_turn.enable": True},
    check="warning",
    cases=r"rollout\.routing/tool-call/spent",
)
def routing_is_not_cut_with_the_response():
    """The tool loop cuts an episode's tokens to the budget and not its experts, which then do not fit."""
    loop = import_module("verl.experimental.agent_loop.agent_loop")
    tool_loop = inspect.getsource(get("experimental.agent_loop.tool_agent_loop.ToolAgentLoop").run)
    experts = import_module("numpy").zeros((9, 1, 1))
    output = loop.AgentLoopOutput(
        prompt_ids=[1, 2], response_ids=[3, 4], response_mask=[1, 1], metrics={}, routed_experts=experts
    )
    worker = mock.Mock(tokenizer=fixture_tokenizer(), rollout_config=mock.Mock(prompt_length=2, response_length=2))
    error = raises(lambda: asyncio.run(loop.AgentLoopWorker._agent_loop_postprocess(worker, output, raw_prompt=[])))
    return "routed_experts=agent_data.routed_experts," in tool_loop and "expanded size" in str(error)


@fault(
    "With routing replay, a partial rollout crashes when it is resumed",
    effect="The job fails at that step.",
    harm="ruins",
    trigger={f"{ROLLOUT}.enable_rollout_routing_replay": True},
    cases=r"rollout\.interrupted",
    raises="numpy.ndarray",
)
def a_resume_cannot_join_the_routing():
    """The client joins the experts of a resumed rollout with `torch.cat`, and vLLM gives them as NumPy arrays."""
    experts = import_module("numpy").zeros((2, 1, 1))
    return "numpy.ndarray" in str(raises(lambda: resumed_request(routed_experts=experts)))


@fault(
    "A partial rollout is resumed with a whole new budget",
    effect="The sampler works on tokens that are then cut off.",
    harm="misleads",
    source="FullyAsyncLLMServerClient.generate",
    cases=r"rollout\.resumed-budget",
)
def a_resume_has_a_whole_budget():
    """The agent loops give a request no `max_tokens`, and the client then gives its resumes none either."""
    loop = inspect.getsource(get("experimental.agent_loop.agent_loop.AgentLoopWorker").generate_sequences)
    return "max_tokens" not in loop and resumed_request() == {}
