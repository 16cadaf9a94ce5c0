"""Each confirmed fault of a released stack, reproduced by calling that stack directly. Nothing here uses rlconform.

A function returns whether its fault is present. Its name is its entry in `rlconform/faults`, and its pattern matches
the ids of the cases that show it. `python faults.py NAME...` prints those of the named faults that are present.
"""

import contextlib
import json
import sys
import warnings

import job_faults  # noqa: F401 - Their patterns are narrower, and so come first.
import mistake_faults  # noqa: F401
import older_faults  # noqa: F401
import openrlhf_faults  # noqa: F401
import skyrl_faults  # noqa: F401
import trl_faults  # noqa: F401
from direct import *  # noqa: F403
from registry import FAULTS, fault


@fault(r"config\.unknown-name/v1/algorithm\.kl_ctrl")
def an_unknown_kl_controller_gets_no_message():
    """A misspelt `kl_ctrl.type` is refused with a bare NotImplementedError."""
    config = compose("algorithm.kl_ctrl.type=adaptiv").algorithm.kl_ctrl
    return repr(raises(lambda: get("trainer.ppo.core_algos.get_kl_controller")(config))) == "NotImplementedError()"


@fault(r"config\.unknown-name")
def names_are_not_validated():
    """A misspelt estimator, loss or KL name passes validation, and fails only at the first update."""
    config = compose(
        "algorithm.adv_estimator=rlooo",
        "algorithm.kl_penalty=k4",
        f"{ACTOR}.kl_loss_type=k4",
        f"{ACTOR}.policy_loss.loss_mode=gpso",
    )
    return not raises(lambda: get("utils.config.validate_config")(config, False, False))


@fault(r"config\.boolean-")
def text_reads_as_true():
    """Flags are not checked, so that `no` or a quoted `false` turns one on, `trust_remote_code` too."""
    return (
        type(model_config(custom_checkpoint("llama"), trust_remote_code="no").tokenizer).__name__ == "CustomTokenizer"
    )


@fault(r"config\.defaults-agree")
def critic_defaults_differ():
    """The critic's dataclass has another default mini-batch size than its YAML file."""
    return get("workers.config.CriticConfig").ppo_mini_batch_size != compose().critic.ppo_mini_batch_size


@fault(r"config\.hf-config-path/worker|wiring\.(tokenizer-path|config-subclass)/worker", "verl-0.7")
def the_legacy_worker_bypasses_the_model_config():
    """The legacy worker takes all from `model.path`, whatever `tokenizer_path`, `hf_config_path` or `_target_` say."""
    keys = (f"actor_rollout_ref.model.{key}={QWEN}" for key in ("tokenizer_path", "hf_config_path"))
    return paths_that_the_legacy_worker_loads(*keys) == {LLAMA}


@fault(
    r"wiring\.(tokenizer-path|config-subclass|use-fast-default|chat-template|trust-source|processor-template/v)"
    r"|export\.companions/\S+/custom-tokenizer"
)
def ppo_builds_its_own_tokenizer():
    """The PPO entrypoints load their own tokenizer and processor, and ignore the model config's keys for them."""
    return tokenizer_of_the_dataset("+actor_rollout_ref.model.custom_chat_template=x").chat_template != "x"


@fault(r"wiring\.processor-template")
def processor_lacks_the_template():
    """A processor without a chat template does not take the tokenizer's."""
    folder = edited("qwen3_5", "tokenizer_config.json", chat_template="x")
    (folder / "chat_template.jinja").unlink()
    return model_config(folder).processor.chat_template is None


@fault(r"wiring\.trust-legacy-key")
def the_old_trust_key_gets_no_answer():
    """A user who sets only `data.trust_remote_code` is never told which key grants trust."""
    with warnings.catch_warnings(record=True) as said:
        error = raises(
            lambda: tokenizer_of_the_dataset("data.trust_remote_code=true", model=custom_checkpoint("llama"))
        )
    return "model.trust_remote_code" not in f"{error} {[str(warning.message) for warning in said]}"


@fault(r"wiring\.substitution-warning")
def a_stock_tokenizer_stands_in_silently():
    """An untrusted custom tokenizer of a Qwen checkpoint is replaced by a stock one without a word."""
    with warnings.catch_warnings(record=True) as said:
        tokenizer = get("utils.hf_tokenizer")(str(custom_checkpoint("qwen3_5")), trust_remote_code=False)
    return type(tokenizer).__name__ != "CustomTokenizer" and not any(
        "trust" in str(warning.message) for warning in said
    )


@fault(r"wiring\.reward-")
def the_reward_worker_loads_its_own_tokenizer():
    """The reward worker bypasses the model config: it always trusts, and misses what a subclass changes."""
    config = compose(f"actor_rollout_ref.model.path={custom_checkpoint('llama')}")
    return (
        type(get("experimental.reward_loop.reward_loop.RewardLoopWorker")(config).input_tokenizer).__name__
        == "CustomTokenizer"
    )


@fault(r"wiring\.processor-kept")
def the_processor_becomes_none():
    """By design, a vision model whose processor does not load goes on without one, after a warning."""
    return model_config(edited("qwen3_5", "preprocessor_config.json", image_processor_type="Missing")).processor is None


@fault(r"tokens\.\S+/sentencepiece")
def alternating_roles_are_refused():
    """The builder's stand-in conversation has two user messages in a row, which some templates refuse."""
    return raises(lambda: appended("sentencepiece", "default", USER))


@fault(r"tokens\.(stream|mask)/first_round", "verl-0.9.0")
def the_stand_in_call_breaks_a_template():
    """The builder's own stand-in call has an object for arguments, which DeepSeek V3's template cannot render."""
    return raises(lambda: appended("first_round", "default", RESULT))


@fault(r"tokens\.stream/harmony")
def harmony_results_are_not_quoted():
    """The gpt-oss builder writes a tool's result without the JSON quotes that the template gives it."""
    return '"r"' not in appended("harmony", "gptoss", RESULT)


@fault(r"tokens\.stream/(chatml|inline)|tokens\.other-stop")
def the_line_break_after_the_stop_token_is_lost():
    """Outside the Qwen family's usual stop token, the line break that follows a stop token is missing."""
    return appended("chatml", "default", USER, "<|im_end|>").startswith("<|im_start|>")


@fault(r"tokens\.stream/named")
def a_placeholder_name_reaches_the_prompt():
    """A tool result without `name` is not given the name of the call that it answers."""
    return "tool f" not in appended("named", "default", {"role": "tool", "content": "r"})


@fault(r"tokens\.stream/(numbered|first_round)|tokens\.template-arguments/numbered")
def counts_start_again_at_each_turn():
    """What a template counts over the conversation, such as images or tool results, starts again at each turn."""
    return "tool 1" in appended("numbered", "default", RESULT, earlier=[CALL, RESULT])


@fault(r"tokens\.cut-off")
def a_cut_off_turn_stays_open():
    """A turn that was cut off before its stop token is not closed."""
    return not appended("qwen3_5", "qwen35", USER, "It is").startswith("<|im_end|>")


@fault(r"tokens\.stop-trained")
def glms_stop_token_is_not_trained():
    """GLM's sampled stop token is removed and added again with mask 0."""
    builder = builder_for("opener", "glm47")
    stop = builder.tokenizer.convert_tokens_to_ids("<|user|>")
    return builder.align_response_metadata(merge(builder, [USER, REPLY], [USER], [stop]), [1])[0][0] == 0


@fault(r"tokens\.tool-output-plain")
def tool_output_can_forge_a_turn():
    """Control tokens in a tool's output become real control ids."""
    builder = builder_for("qwen3_5", "qwen35")
    forged = merge(builder, [USER, CALL], [{**RESULT, "content": "<|endoftext|>"}], [1])
    return builder.tokenizer.pad_token_id in forged.token_ids


@fault(r"tokens\.(loop-trouble/empty|single-turn/empty)|rollout\.aborted")
def an_empty_sample_breaks_the_episode():
    """When the sampler returns nothing, the tool loop reports the prompt as the response."""
    return tool_loop([]).response_ids != []


@fault(r"tokens\.loop-truncation")
def truncation_sides_are_crossed():
    """`tool_response_truncate_side` names the side that is kept, where later releases name the side that is cut."""
    output = tool_loop(
        ['<tool_call>{"name": "f", "arguments": {}}</tool_call>'],
        "max_tool_response_length=2",
        "tool_response_truncate_side=left",
    )
    return "12" in fixture_tokenizer().decode(output.response_ids)


@fault(r"tokens\.loop-|rollout\.interrupted/tool-call")
def the_tool_loop_loses_a_line_break():
    """The tool loop leaves out the line break between the stop token and the tool's turn."""
    output = tool_loop(['<tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>'])
    return "<|im_end|><|im_start|>user" in fixture_tokenizer().decode(output.response_ids)


@fault(r"tokens\.sft")
def sft_repeats_what_template_arguments_add():
    """The SFT dataset measures the default system prompt without the template's arguments, and then refuses the row."""
    return raises(lambda: sft_row(apply_chat_template_kwargs={"style": "terse"}))


@fault(r"data\.sft-limit")
def sft_always_cuts_the_right():
    """In its default padding mode, the SFT dataset cuts the right side though `truncation=left`."""
    return sft_row(max_length=5, truncation="left")["input_ids"].tolist() == sft_row()["input_ids"][:5].tolist()


@fault(r"data\.truncation")
def prompt_truncation_is_not_read():
    """`data.truncation` has no effect on RL prompts: an overlong one is neither refused nor cut on the side named."""
    outputs = [tool_loop(["a"], prompt_length=4, truncation=side).prompt_ids for side in ("error", "left", "right")]
    return outputs[0] == outputs[1] == outputs[2]


@fault(r"data\.nothing-left")
def an_empty_dataset_is_blamed_on_the_batch_size():
    """When the filter leaves no row, the error is about a batch size of 0 that the user never set."""
    create = get("trainer.ppo.ray_trainer.RayPPOTrainer")._create_dataloader
    return "batch_size=0" in str(raises(lambda: create(mock.Mock(config=compose()), [], [], list, [])))


@fault(r"data\.storage-form")
def a_neighbours_image_field_breaks_a_row():
    """Parquet gives a text part its neighbour's `image` field as a null, which is then taken for an image."""
    parts = [{"type": "text", "text": "a"}], [{"type": "image", "image": "a.png"}]
    dataset = rl_dataset([{"prompt": [{"role": "user", "content": content}]} for content in parts])
    return raises(lambda: __import__("qwen_vl_utils").process_vision_info(dataset[0]["raw_prompt"]))


@fault(r"data\.length-filter")
def the_filter_does_not_count_an_image():
    """The length filter does not count the placeholders to which an image expands."""
    row = {"prompt": [{"role": "user", "content": "<image>"}], "images": [{"bytes": png(64, 64)}]}
    return len(rl_dataset([row], filter_overlong_prompts=True, max_prompt_length=40, image_patch_size=4)) == 1


@fault(r"advantage\.formula/\S+/bf16")
def sums_stay_in_bf16():
    """Estimators keep the rewards' dtype: RLOO turns bfloat16 rewards of 100, 100.5 and 101 into -1, 0 and 1."""
    return advantages("rloo", [100, 100.5, 101], dtype="bfloat16") != [-0.75, 0, 0.75]


@fault(r"advantage\.formula/\S+/equal-rewards")
def equal_rewards_get_an_advantage():
    """GRPO divides the rounding error of a mean by a deviation near zero, so that equal rewards get an advantage."""
    return advantages("grpo", [10.1] * 7)[0] > 0.1


@fault(r"advantage\.precision")
def a_mean_is_rounded_at_the_rewards_scale():
    """Rewards near a million lose several percent of a spread of 1 to the rounding of their mean."""
    return abs(advantages("opo", [1e6, 1e6 + 1, 1e6 + 3.5, 1e6, 1e6])[0] + 0.9) > 0.01


@fault(r"advantage\.(formula|observations)/reinforce_plus_plus/")
def an_observation_cuts_off_the_return():
    """REINFORCE++ zeroes the return at a masked token, so that no reward reaches a turn before a tool's result."""
    function = get("trainer.ppo.core_algos.compute_reinforce_plus_plus_outcome_advantage")
    return function(tensor([[0.0, 0, 1]]), tensor([[1, 0, 1]]), compose().algorithm)[1][0, 0] == 0


@fault(r"advantage\.(conventions|equivalent)/rloo_vectorized")
def the_two_rloos_differ_on_a_group_of_one():
    """A group of one keeps its reward with `rloo`, and gets 0 with `rloo_vectorized`."""
    return advantages("rloo", [5.0]) != advantages("rloo_vectorized", [5.0])


@fault(r"advantage\.conventions/gpg")
def gpg_counts_zero_rewards():
    """GPG scales by the share of nonzero rewards, where its paper has the share of groups with unequal rewards."""
    return advantages("gpg", [0.0, 1.0]) != advantages("gpg", [1.0, 2.0])


@fault(r"advantage\.dispatch/\S+/no-std/v0|advantage\.dispatch/grpo_vectorized")
def no_std_is_lost_on_the_way():
    """The dispatcher passes `norm_adv_by_std_in_grpo` to `grpo` alone."""
    return dispatched("grpo_vectorized", norm_adv_by_std_in_grpo=False) == dispatched("grpo_vectorized")


@fault(r"advantage\.dispatch/\S*optimal_token_baseline/\S+/v0")
def token_baselines_refuse_the_config():
    """The dispatcher passes a `config` argument that the optimal token baselines do not take."""
    return raises(lambda: dispatched("optimal_token_baseline"))


@fault(r"advantage\.dispatch/\S+/v1")
def v1_fetches_too_few_fields():
    """v1 does not fetch the fields that some estimators need, such as `remax` since 0.9, and crashes with them."""
    return "sum_pi_squared" not in fields_that_v1_fetches("optimal_token_baseline")


@fault(r"advantage\.group-ids")
def group_ids_are_used_as_indices():
    """`grpo_vectorized` parses group ids as integers and uses them as indices, so that "1" and "01" are one group."""
    return advantages("grpo_vectorized", [0.0, 1, 5, 9], ["1", "1", "01", "01"]) != advantages(
        "grpo_vectorized", [0.0, 1, 5, 9], list("aabb")
    )


@fault(r"advantage\.id-containers/grpo/tensor$")
def ids_in_a_tensor_raise_a_key_error():
    """With group ids in a tensor, GRPO raises a KeyError that does not say what is wrong."""
    function = get("trainer.ppo.core_algos.compute_grpo_outcome_advantage")
    return isinstance(raises(lambda: function(tensor([[1.0], [3.0]]), tensor([[1], [1]]), tensor([0, 0]))), KeyError)


@fault(r"advantage\.id-containers")
def ids_in_a_tensor_make_groups_of_one():
    """Group ids in a tensor are hashed by identity, so that each row silently becomes a group of its own."""
    function = get("trainer.ppo.core_algos.compute_rloo_outcome_advantage")
    return function(tensor([[1.0], [3.0]]), tensor([[1], [1]]), tensor([0, 0]))[0].tolist() == [[1], [3]]


@fault(r"advantage\.masked-zero")
def masked_tokens_have_advantages():
    """GAE leaves advantages at masked tokens, and ReMax leaves returns there."""
    function = get("trainer.ppo.core_algos.compute_gae_advantage_return")
    return function(tensor([[0.0, 0, 1]]), tensor([[0.5, 0, 0]]), tensor([[1, 0, 1]]), 1, 1)[0][0, 1] != 0


@fault(r"advantage\.masked/")
def a_masked_nan_reaches_the_advantages():
    """Estimators sum over masked positions or multiply by the mask, so that a NaN there spreads."""
    function = get("trainer.ppo.core_algos.compute_rloo_outcome_advantage")
    return function(tensor([[1, float("nan")], [0, 0]]), tensor([[1, 0], [1, 0]]), ["a", "a"])[0].isnan().any()


@fault(r"advantage\.bad-input|loss\.aggregation-edges")
def bad_input_is_not_refused():
    """A NaN reward or a wrong shape is not refused, and a batch with no live token has a loss of NaN."""
    return (
        not raises(lambda: advantages("rloo", [float("nan"), 1])) and aggregated([[1.0]], [[0]], "token-mean").isnan()
    )


@fault(r"advantage\.finite")
def opo_divides_by_zero():
    """OPO gives NaN for a group whose responses are all empty."""
    function = get("trainer.ppo.core_algos.compute_opo_outcome_advantage")
    return function(tensor([[0.0], [0.0]]), tensor([[0], [0]]), ["a", "a"])[0].isnan().any()


@fault(r"advantage\.mask-dtype")
def gae_refuses_a_boolean_mask():
    """GAE and REINFORCE++ subtract the mask from 1, which a boolean mask does not allow."""
    function = get("trainer.ppo.core_algos.compute_gae_advantage_return")
    return raises(lambda: function(tensor([[0.0, 1]]), tensor([[0.0, 0]]), tensor([[True, True]]), 1, 1))


@fault(r"loss\.(masked|aggregation)/")
def a_masked_nan_reaches_the_loss():
    """The `seq-mean` modes and several losses multiply by the mask, so that a NaN at a masked position spreads."""
    return aggregated([[1, float("nan")]], [[1, 0]], "seq-mean-token-mean").isnan()


@fault(r"loss\.(value-)?masked-gradient")
def a_masked_nan_reaches_the_gradient():
    """The losses mask only their result, so that a NaN at a masked position stays in the gradient."""
    values = tensor([[1.0, float("nan")]]).requires_grad_()
    get("trainer.ppo.core_algos.compute_value_loss")(values, values, values, tensor([[1, 0]]), 0.2)[0].backward()
    return values.grad.isnan().any()


@fault(r"loss\.split|update\.actor/\S+/geo_mean")
def geo_mean_depends_on_the_split():
    """`geo_mean` averages over its own micro-batch, so that its gradient grows with the number of micro-batches."""
    return policy_loss("geo_mean", 0.0, global_batch_size=8) == policy_loss("geo_mean", 0.0, global_batch_size=1)


@fault(r"loss\.extreme-ratio")
def an_extreme_ratio_overflows():
    """`geo_mean`, `clip_cov` and `kl_cov` do not bound the ratio before they exponentiate it."""
    return policy_loss("geo_mean", 100.0).isinf()


@fault(r"loss\.kl/")
def the_plus_forms_do_not_work():
    """Every KL name that ends in `+` raises NotImplementedError."""
    return raises(lambda: get("trainer.ppo.core_algos.kl_penalty")(tensor([0.0]), tensor([1.0]), "k3+"))


@fault(r"update\.\S+/qwen3_5/\S+/packed")
def packed_qwen3_5_samples_mix():
    """Without the linear-attention kernels, as on a CPU, a packed Qwen3.5 sample depends on the one before it."""
    return (packed_logits([60, 61, 62]) - packed_logits([70, 71, 72])).abs().max() > 0.01


@fault(r"(update|rollout)\.\S+/qwen2_5_vl/")
def qwen2_5_vl_crashes_under_transformers_5():
    """verl's forward pass for Qwen2.5-VL takes the vision tower's output for a tensor, at least on rows of text."""
    model = patched("qwen2_5_vl")
    positions = tensor([0, 1]).expand(4, 1, 2)
    return "BaseModelOutput" in str(raises(lambda: model(input_ids=tensor([[60, 61]]), position_ids=positions)))


@fault(
    r"update\.(actor/v0/llama|policy-term|split|speed-options/actor)|run\.plain-loop/v0|metrics\.split/v0/actor",
    "verl-0.7",
)
def the_legacy_actor_depends_on_the_split():
    """The legacy actor averages the means of its micro-batches, so that `token-mean` favours short responses."""
    return abs(legacy_gradient_norm("actor", size=1) / legacy_gradient_norm("actor", size=2) - 1) > 0.01


@fault(r"update\.(critic/v0|speed-options/critic)|(metrics\.split|config\.effect)/v0/critic", "verl-0.7")
def the_legacy_critic_depends_on_the_split():
    """The legacy critic averages the means of its micro-batches, so that `token-mean` favours short responses."""
    return abs(legacy_gradient_norm("critic", size=1) / legacy_gradient_norm("critic", size=2) - 1) > 0.01


@fault(r"update\.(ranks/critic|critic|speed-options/critic)/", "verl-0.8")
def the_value_loss_ignores_the_whole_batch():
    """The engine's value loss is a mean over its own micro-batch, whatever the size of the whole batch."""
    return engine_value_loss(batch_num_tokens=2) == engine_value_loss(batch_num_tokens=8)


@fault(r"run\.resume/v0/\w+/epoch-end|run\.resumed-reference/v0|sync\.occasions/v0/resume", "verl-0.7")
def v0_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, v0 finds its data loader exhausted and skips an epoch."""
    return batches_after_resuming("trainer.ppo.ray_trainer.RayPPOTrainer") == []


@fault(r"run\.resume/v1/\w+/epoch-end|run\.resumed-reference/v1|sync\.occasions/v1/resume", "verl-0.8")
def v1_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, v1 finds its data loader exhausted and skips an epoch."""
    return batches_after_resuming("trainer.main_ppo_sync.PPOTrainer") == []


@fault(r"run\.resume/v0/shuffled")
def v0_repeats_an_order_after_resuming():
    """By design, v0 does not restore its sampler at an epoch's end. It then repeats the first epoch's order."""
    return not resumed_v0(step=2, steps_per_epoch=2).train_dataloader.load_state_dict.called


@fault(r"run\.resume/\S+/adaptive-kl")
def the_kl_coefficient_is_not_saved():
    """An adaptive KL controller's coefficient is not in the checkpoint, and starts again after resuming."""
    return not hasattr(resumed_v0(step=1, steps_per_epoch=2).kl_ctrl_in_reward, "value")


@fault(r"run\.resume/sft")
def sft_skips_an_epoch_after_resuming():
    """Resumed at an epoch's end, SFT finds its data loader exhausted and skips an epoch."""
    return sft_steps(resumed_after=2) == 0


@fault(r"run\.no-validation")
def sft_crashes_without_validation():
    """SFT crashes after a step with `test_freq=0`, or with a `test_freq` and no validation files."""
    return raises(lambda: sft_steps(test_freq=0)) and raises(lambda: sft_steps(test_freq=2))


@fault(r"run\.critic-warmup")
def v0_does_not_save_during_warm_up():
    """v0 saves no checkpoint while only the critic is trained, whatever `save_freq` says."""
    warming, usual = after_one_v0_step("trainer.critic_warmup=5"), after_one_v0_step()
    return usual._save_checkpoint.called and not warming._save_checkpoint.called


@fault(r"device\.(cpu-host|unordered-npus)")
def a_cpu_host_gets_cuda():
    """Where torch finds no accelerator, as with NPUs listed out of order, the device is still `cuda`."""
    get("utils.device.auto_set_device")(config := compose())
    return config.trainer.device == "cuda"


@fault(r"device\.visible-list")
def a_physical_id_is_used_as_an_index():
    """When Ray does not narrow the visible devices, a worker passes its physical id to `set_device`."""
    return index_that_a_worker_sets("4,5,6,7", assigned="5") == 5 and index_that_a_worker_sets("0,2,1,3", "2") == 2


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        present = [name for name in sys.argv[1:] if FAULTS[name]()]
    print(json.dumps(present))
