"""Whole runs: both entrypoints, resuming, rewards and loggers."""

import json
import pathlib
from unittest import mock

import pytest
import transformers
from conftest import same

from rlref.errors import UsageError
from rlref.training import checkpoint, tracking

# Two steps an epoch, with everything that has state.
SHORT = [
    "data.train_max_samples=8",
    "data.val_max_samples=4",
    "data.train_batch_size=4",
    "data.max_response_length=3",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.actor.shuffle=true",
    "algorithm.adv_estimator=gae",
    "algorithm.use_kl_in_reward=true",
    "algorithm.kl_ctrl.type=adaptive",
    "algorithm.kl_ctrl.horizon=50",
    "trainer.critic_warmup=2",
    "actor_rollout_ref.actor.optim.lr_warmup_steps=2",
    "trainer.total_training_steps=4",
    "trainer.save_freq=1",
    "trainer.test_freq=2",
    "trainer.resume_mode=auto",
]


def test_v0_and_v1_give_identical_weights(toy):
    run = toy()
    assert run.run("v0", *SHORT, "trainer.use_v1=false") == run.run("v1", *SHORT)
    assert same(run.weights("v0", 4), run.weights("v1", 4))
    assert not same(run.weights("v1", 3), run.weights("v1", 4))


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (tracking.Tracking, "log", 2),  # Before the first checkpoint.
        (tracking.Tracking, "log", 3),  # While only the critic has been trained.
        (tracking.Tracking, "log", 4),  # After an epoch's end.
        (checkpoint.dcp, "save", 6),  # Between the actor's state and the critic's.
        (pathlib.Path, "rename", 3),  # With the whole checkpoint staged.
        (checkpoint, "write_atomically", 6),  # With it in place, but not yet named as the latest.
    ],
)
def test_a_killed_run_resumes_to_identical_weights_and_metrics(toy, owner, name, call):
    run, original, calls = toy(), getattr(owner, name), iter(range(1, 100))

    def dies(*args, **kwargs):
        if next(calls) == call:
            raise Killed
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, dies), pytest.raises(Killed):
        run.run("killed", *SHORT)
    with (run.folder / "killed/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "da')
    assert run.run("killed", *SHORT) == run.run("straight", *SHORT)
    assert same(run.weights("killed", 4), run.weights("straight", 4))


def test_a_checkpoint_of_format_1_keeps_its_layout_and_a_newer_one_is_refused(toy):
    run = toy()
    run.run("run", *SHORT, "trainer.max_actor_ckpt_to_keep=2")
    assert sorted(path.name for path in (run.folder / "run").glob("global*")) == ["global_step_3", "global_step_4"]
    file = run.folder / "run/global_step_4/trainer.json"
    state = json.loads(file.read_text())
    assert (state.keys() >= {"format", "step", "data", "kl_coef"}, state["format"]) == (True, 1)
    stored = checkpoint.dcp.FileSystemReader(file.parent / "actor/state").read_metadata().state_dict_metadata
    assert {key.removesuffix(".model.lm_head.weight") for key in stored if "lm_head" in key or "." not in key} == {
        "steps",
        "weight",
        "step",
        "exp_avg",
        "exp_avg_sq",
    }
    file.write_text(json.dumps(state | {"format": 2}))
    with pytest.raises(UsageError, match="newer release"):
        run.run("run", *SHORT)


@pytest.mark.parametrize(
    ("body", "message"), [("1 / 0", "raised ZeroDivisionError"), ("float('nan')", "is nan"), ("None", "is None")]
)
def test_a_bad_reward_stops_the_run_and_names_the_row(toy, tmp_path, body, message):
    (file := tmp_path / "reward.py").write_text(f"def compute_score(**_):\n    return {body}\n")
    with pytest.raises(UsageError, match=rf"test\.parquet, row \d+: the reward .*{message}"):
        toy().run("run", *SHORT, f"reward.custom_reward_function.path={file}")


@pytest.mark.parametrize(
    "override",
    [
        "algorithm.adv_estimator=remax",
        "actor_rollout_ref.actor.fsdp_config.dtype=bfloat16",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "actor_rollout_ref.model.enable_gradient_checkpointing=true",
        "algorithm.rollout_correction.rollout_is=token",
        "actor_rollout_ref.rollout.ignore_eos=true",
    ],
)
def test_an_option_trains(toy, override):
    last = toy("image", "qwen3_5").run("run", *SHORT, "trainer.save_freq=-1", override)[-1][1]
    assert 0 < last["actor/grad_norm"] < 1000
    assert (last["response_length/min"] == 3) == ("ignore_eos" in override)


def test_tensorboard_and_wandb_get_the_metrics(toy):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run, wandb = toy(), mock.Mock()
    with mock.patch.dict("sys.modules", wandb=wandb):
        run.run("run", *SHORT, "trainer.logger=[tensorboard,wandb]")
    events = accumulator.EventAccumulator(str(run.folder / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("critic/score/mean")] == [1, 2, 3, 4]
    assert [call.kwargs["step"] for call in wandb.log.call_args_list] == [0, 1, 2, 3, 4]


def test_validation_samples_at_its_temperature_without_do_sample(toy):
    words = [f"actor_rollout_ref.rollout.val_kwargs.{word}" for word in ("n=16", "temperature=1")]
    run, key = toy(), "val-aux/digits/acc/std@16"
    assert run.run("sampled", *SHORT, "trainer.val_only=true", *words)[0][1][key] > 0
    assert run.run("greedy", *SHORT, "trainer.val_only=true", words[0])[0][1][key] == 0


@pytest.mark.parametrize("key", ["output_router_logits", "output_hidden_states"])
def test_a_config_that_asks_for_more_outputs_trains_as_without_and_keeps_the_key(toy, key):
    run = toy("digits", "qwen3_5_moe")
    plain = run.run("plain", *SHORT)
    config = json.loads((file := run.folder / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"text_config": config["text_config"] | {key: True}}))
    assert run.run("run", *SHORT) == plain
    assert json.loads((run.folder / "run/global_step_4/actor/huggingface/config.json").read_text())["text_config"][key]


def test_rows_of_the_head_that_have_no_token_are_neither_sampled_nor_scored(toy):
    run = toy()
    plain = run.run("plain", *SHORT)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    model.resize_token_embeddings(64, mean_resizing=False)
    model.save_pretrained(run.folder / "model")
    assert run.run("padded", *SHORT)[1][1] == pytest.approx(plain[1][1], rel=1e-4, abs=1e-6)


def test_the_console_has_the_key_metrics_and_a_rewards_own(toy, tmp_path, capsys):
    (file := tmp_path / "reward.py").write_text("def compute_score(**_):\n    return {'score': 1, 'format': 0.5}\n")
    toy().run("run", *SHORT, f"reward.custom_reward_function.path={file}", "trainer.logger=console")
    last = capsys.readouterr().out.splitlines()[-1]
    for shown in (
        "critic/score/mean 1",
        "actor/entropy",
        "num_turns/mean 2",
        "reward_extra/format/mean 0.5",
        "val-core/",
    ):
        assert shown in last
