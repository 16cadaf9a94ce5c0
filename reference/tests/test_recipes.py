"""What verl's recipes use: LoRA, rollout correction, DAPO, class tools and the rollout's own limits."""

import json
import math
import textwrap
from unittest import mock

import peft
import pytest
import torch
import transformers
from conftest import same

from rlref import algorithms
from rlref.config.schema import RolloutCorrectionConfig
from rlref.errors import UsageError
from rlref.training import ppo, worker
from rlref.training.batch import Batch, Sample

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))
CORRECTION = "algorithm.rollout_correction"
LORA = [f"{MODEL}.lora_rank=8", f"{ACTOR}.optim.lr=5e-3"]
IN_FLOAT32 = "trainer.device=cpu"  # An accelerator computes in bfloat16.
SHORT = [
    "data.train_max_samples=64",
    "data.val_files=null",
    "data.train_batch_size=4",
    "data.max_response_length=3",
    f"{ACTOR}.ppo_mini_batch_size=2",
    "trainer.total_training_steps=4",
    "trainer.save_freq=2",
    "trainer.resume_mode=auto",
]


@pytest.fixture
def loops():
    """Each loop that ran, with the batches that it learnt from."""
    seen, learn = [], ppo.PPOLoop.learn

    def watched(loop, step, batch):
        seen.append((loop, batch))
        return learn(loop, step, batch)

    with mock.patch.object(ppo.PPOLoop, "learn", watched):
        yield seen


def plain_log_probs(model, sample):
    ids = torch.tensor([sample.prompt + sample.response])
    log_probs = model(ids).logits[0, len(sample.prompt) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(sample.response)), sample.response].tolist()


def reward_file(folder, body):
    (file := folder / "reward.py").write_text(
        f"def compute_score(solution_str, ground_truth, extra_info, **_):\n    {body}\n"
    )
    return f"reward.custom_reward_function.path={file}"


def test_lora_learns_and_both_of_its_exports_give_the_trained_policy(toy, loops):
    run = toy()
    metrics = run.run("run", *LORA, IN_FLOAT32, "data.train_max_samples=512", "trainer.total_training_steps=120")
    assert metrics[0][1]["val-core/digits/acc/mean@1"] < 0.3 < 0.9 < metrics[-1][1]["val-core/digits/acc/mean@1"]

    actor, sample = loops[-1][0].worker.actor, Sample([15, 11, 7, 3, 0, 1, 16, 15, 12], [7, 2, 16], [1, 1, 1])
    assert all("lora_" in name for name in actor.trained)
    trained = actor.infer(Batch([sample], torch.device("cpu")))["log_probs"][0].tolist()
    load, folder = transformers.AutoModelForCausalLM.from_pretrained, run.folder / "run/global_step_120/actor"
    adapted = peft.PeftModel.from_pretrained(load(run.folder / "model"), folder / "lora_adapter")
    assert plain_log_probs(load(folder / "huggingface"), sample) == pytest.approx(trained, abs=1e-4)
    assert plain_log_probs(adapted, sample) == pytest.approx(trained, abs=1e-4)
    assert plain_log_probs(load(run.folder / "model"), sample) != pytest.approx(trained, abs=0.1)


@pytest.mark.parametrize(("task", "model_type"), [("digits", "qwen3"), ("image", "qwen3_5_moe")])
def test_lora_resumes_to_identical_weights(toy, task, model_type):
    run = toy(task, model_type)
    words = [*SHORT, *LORA, f"{ACTOR}.use_kl_loss=true", f"{MODEL}.enable_gradient_checkpointing=true"]
    words += ["algorithm.adv_estimator=gae", "critic.model.lora_rank=4"]
    run.run("stopped", *words, "trainer.total_training_steps=2")
    assert run.run("stopped", *words) == run.run("straight", *words)
    assert same(run.weights("stopped", 4), run.weights("straight", 4))
    assert not same(run.weights("straight", 2), run.weights("straight", 4))


def test_an_adapter_trains_on_and_samples_while_the_base_is_the_kls_reference(toy, loops):
    run = toy()
    run.run("first", *SHORT, *LORA, f"{ACTOR}.optim.lr=0.05")
    folder = run.folder / "first/global_step_4/actor"
    loops.clear()
    adapter = f"{MODEL}.lora_adapter_path={folder}/lora_adapter"
    run.run("second", *SHORT, IN_FLOAT32, adapter, f"{ACTOR}.use_kl_loss=true")
    base, merged = map(
        transformers.AutoModelForCausalLM.from_pretrained, (run.folder / "model", folder / "huggingface")
    )
    for step, name, model in ((0, "rollout_log_probs", merged), (3, "ref_log_prob", base)):
        (loop, batch), sample = loops[step], loops[step][1].samples[0]
        assert batch[name][0, : len(sample.mask)].tolist() == pytest.approx(plain_log_probs(model, sample), abs=1e-4)
    assert torch.allclose(batch["rollout_log_probs"], batch["old_log_probs"], atol=1e-4)
    assert not torch.allclose(batch["ref_log_prob"], batch["old_log_probs"], atol=1e-2)
    assert loop.worker.ref is None


@pytest.mark.parametrize("word", ["target_modules=[q_prog]", "lora_adapter_path=./nowhere"])
def test_an_adapter_that_does_not_fit_is_named(toy, word):
    with pytest.raises(UsageError, match=word.partition("=")[0]):
        toy().run("run", *SHORT, *LORA, f"{MODEL}.{word}")


RATIOS, MASK = torch.tensor([[1.0, 4.0, 0.25], [1.5, 1.0, 9.0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"rollout_is": "token"}, [[1, 2, 0.25], [1.5, 1, 0]]),
        ({"rollout_is": "token", "rollout_is_threshold": "0.5_2.0"}, [[1, 0, 0], [1.5, 1, 0]]),
        ({"rollout_is": "sequence", "rollout_is_batch_normalize": True}, [[0.8, 0.8, 0.8], [1.2, 1.2, 0]]),
    ],
)
def test_importance_weights(options, weights):
    seen = algorithms.compute_rollout_is_weights(RATIOS.log(), RATIOS * 0, MASK, RolloutCorrectionConfig(**options))
    assert torch.allclose(seen, torch.tensor(weights))


@pytest.mark.parametrize(
    ("criteria", "thresholds", "kept"),
    [
        ("token_k1", "0.6_1.6", [[1, 0, 0], [1, 1, 0]]),
        ("token_k1", 1.2, [[1, 0, 0], [0, 1, 0]]),
        ("seq_sum_k1", "0.9_1.1", [[1, 1, 1], [0, 0, 0]]),
        ("token_k3,seq_max_k2", "0.05,0.5", [[0, 0, 0], [0, 1, 0]]),
    ],
)
def test_rejection(criteria, thresholds, kept):
    config = RolloutCorrectionConfig(rollout_rs=criteria, rollout_rs_threshold=thresholds)
    assert algorithms.compute_rollout_rejection_mask(RATIOS.log(), RATIOS * 0, MASK, config).int().tolist() == kept


def first_update(run, name, *words, error=0.0):
    """The gradient's norm, with a sampler that is off by `error` on each token."""
    sample = worker.sample

    def inexact(*arguments):
        return [(ids, [value + error for value in log_probs]) for ids, log_probs in sample(*arguments)]

    one = [f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.entropy_coeff=0", "trainer.total_training_steps=1"]
    with mock.patch.object(worker, "sample", inexact):
        return run.run(name, *SHORT, *one, *(f"{CORRECTION}.{word}" for word in words))[0][1]["actor/grad_norm"]


@pytest.mark.parametrize(
    ("words", "factor"),
    [
        (["rollout_is=token"], 1.1),
        (["rollout_is=token", "rollout_is_batch_normalize=true"], 1),
        (["rollout_rs=token_k1", "rollout_rs_threshold=1.2"], 1),
        (["rollout_rs=token_k1", "rollout_rs_threshold=1.05"], 0),
        (["bypass_mode=true"], 1.1),
        (["bypass_mode=true", "rollout_is=token"], 1.1),
        (["bypass_mode=true", "loss_type=reinforce"], 1),
        (["bypass_mode=true", "loss_type=reinforce", "rollout_is=token", "rollout_is_threshold=1.05"], 1.05),
        (["bypass_mode=true", "rollout_rs=seq_mean_k1", "rollout_rs_threshold=0.95_1.05"], 0),
    ],
)
def test_each_correction_scales_the_gradient_as_it_should(toy, words, factor):
    run = toy()
    plain = first_update(run, "plain")
    assert plain > 0
    assert first_update(run, "corrected", *words, error=-math.log(1.1)) == pytest.approx(factor * plain, rel=1e-3)


FILTER = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=acc"]


def test_the_group_filter_fills_each_batch_with_informative_groups_and_resumes(toy, loops):
    run = toy()
    metrics = run.run("straight", *SHORT, *FILTER)
    scores = torch.stack([batch["token_level_scores"].sum(-1).view(4, 8) for _, batch in loops])
    assert (scores.amax(-1) > scores.amin(-1)).all()
    assert len({tuple(sample.prompt) for _, batch in loops for sample in batch.samples}) == 16
    assert sum(data["training/filter_groups/evicted_samples"] for _, data in metrics) > 0
    run.run("stopped", *SHORT, *FILTER, "trainer.total_training_steps=2")
    assert run.run("stopped", *SHORT, *FILTER) == metrics


@pytest.mark.parametrize(("word", "message"), [("max_num_gen_batches=2", "only 0 of 8 prompts"), ("metric=ac", "acc")])
def test_a_filter_that_cannot_fill_a_batch_says_so(toy, tmp_path, word, message):
    with pytest.raises(UsageError, match=message):
        toy().run("run", *SHORT, *FILTER, reward_file(tmp_path, "return 0"), f"algorithm.filter_groups.{word}")


@pytest.mark.parametrize("section", ["reward.reward_kwargs.overlong_buffer_cfg", "reward_model.overlong_buffer"])
def test_the_overlong_penalty_grows_over_the_buffer_and_leaves_the_accuracy(toy, tmp_path, loops, section):
    buffer = [f"{section}.{word}" for word in ("enable=true", "len=4", "penalty_factor=0.5")]
    words = ["reward_model.reward_manager=dapo", "data.max_response_length=6", reward_file(tmp_path, "return 1")]
    metrics = toy().run("run", *SHORT, *buffer, *words)
    scores = {
        len(sample.mask): score
        for _, batch in loops
        for sample, score in zip(batch.samples, batch["token_level_scores"].sum(-1).tolist(), strict=True)
    }
    assert scores == {1: 1, 2: 1, 3: 0.875, 4: 0.75, 5: 0.625, 6: 0.5}
    assert metrics[0][1]["reward_extra/acc/min"] == 1


@pytest.fixture
def class_tool(tmp_path, monkeypatch):
    source = """
        from rlref.tokens import BaseTool, ToolResponse

        class Die(BaseTool):
            async def create(self, instance_id=None, create_kwargs=None):
                return create_kwargs["face"], ToolResponse()

            async def execute(self, instance_id, parameters, **_):
                return ToolResponse(text=instance_id), self.config["reward"], {}
    """
    (tmp_path / "my_die.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    schema = {"type": "function", "function": {"name": "roll", "description": "Roll."}}
    tool = {"class_name": "my_die.Die", "config": {"type": "native", "reward": 0.25}, "tool_schema": schema}
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    return [
        f"{ROLLOUT}.multi_turn.function_tool_path=null",
        f"{ROLLOUT}.multi_turn.tool_config_path={tmp_path}/tools.yaml",
    ]


@pytest.mark.parametrize(
    ("default", "of_the_row", "calls"),
    [("null", None, True), ("single_turn_agent", None, False), ("single_turn_agent", "tool_agent", True)],
)
def test_a_class_tool_gets_its_rows_arguments_in_the_loop_that_is_named(
    toy, tmp_path, loops, class_tool, default, of_the_row, calls
):
    about = {"tools_kwargs": {"roll": {"create_kwargs": {"face": "777"}}}}
    (tmp_path / "rows.jsonl").write_text(
        f"{json.dumps({'prompt': '?', 'agent_name': of_the_row, 'extra_info': about})}\n" * 4
    )
    words = [f"data.train_files={tmp_path}/rows.jsonl", f"{ROLLOUT}.agent.default_agent_loop={default}"]
    words += ["data.max_response_length=16", reward_file(tmp_path, "return sum(extra_info['tool_rewards'])")]
    toy("tool").run("run", *SHORT, *class_tool, *words)
    answered = [sample for _, batch in loops for sample in batch.samples if sample.turns > 1]
    assert bool(answered) == calls
    for sample in answered:
        assert [token for token, bit in zip(sample.response, sample.mask, strict=True) if not bit].count(7) == 3
        assert sample.reward == 0.25


@pytest.mark.parametrize(
    ("word", "prompt", "response"), [("response_length=5", 9, 5), ("max_model_len=11", 9, 2), ("prompt_length=6", 6, 3)]
)
def test_the_rollouts_own_limits_hold(toy, word, prompt, response):
    data = toy().run("run", *SHORT, f"{ROLLOUT}.ignore_eos=true", f"{ROLLOUT}.{word}")[0][1]
    assert (data["prompt_length/max"], data["response_length/max"]) == (prompt, response)


def test_mixed_precision_sets_the_actors_and_the_reference_policys_type(toy, loops):
    toy().run("run", *SHORT, f"{ACTOR}.use_kl_loss=true", f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16")
    assert loops[0][0].worker.actor.dtype == loops[0][0].worker.ref.dtype == torch.bfloat16
