"""A run is never lost, and never silently changed."""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import yaml
from conftest import same
from safetensors.torch import load_file, save_file

from rlref.config import load_config
from rlref.config.schema import TrainerConfig
from rlref.errors import UsageError, printable
from rlref.main_ppo import run_ppo
from rlref.training.checkpoint import Checkpoints

MODEL = "actor_rollout_ref.model"
REWARD = "reward.custom_reward_function.path"
SHORT = [
    "data.train_max_samples=8",
    "data.val_max_samples=4",
    "data.train_batch_size=4",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "trainer.total_training_steps=4",
    "trainer.save_freq=2",
    "trainer.resume_mode=auto",
]
HALF = [*SHORT, "trainer.total_training_steps=2"]


def from_step(run, step):
    return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/run/global_step_{step}"]


def test_validating_an_early_checkpoint_only_adds_a_line(toy):
    run = toy()
    before = run.run("run", *SHORT)
    after = run.run("run", *SHORT, "trainer.val_only=true", *from_step(run, 2))
    assert (after[:-1], after[-1][0]) == (before, 2)


def test_training_on_from_an_early_checkpoint_sets_the_later_lines_and_weights_aside(toy, logs):
    run = toy()
    run.run("run", *SHORT)
    lines, weights = (run.folder / "run/metrics.jsonl").read_text(), run.weights("run", 4)
    run.run("run", *SHORT, "actor_rollout_ref.actor.optim.lr=0.01", *from_step(run, 2))
    assert (run.folder / "run/metrics.1.jsonl").read_text() == lines
    assert same(weights, run.weights("run/replaced", "4.1"))
    assert "actor_rollout_ref.actor.optim.lr (0.001 -> 0.01)" in logs.text


def other_weights(run):
    shutil.copytree(run.folder / "model", run.folder / "other")
    weights = load_file(file := run.folder / "other/model.safetensors")
    save_file({key: value + 1e-3 for key, value in weights.items()}, file, {"format": "pt"})
    return f"{MODEL}.path={run.folder}/other"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (other_weights, "the weights in the actor's model.path"),
        (lambda run: f"data.train_files={run.folder}/test.parquet", "the rows of data.train_files"),
        (lambda run: f"{MODEL}.custom_chat_template='{{{{ messages[0].content }}}}'", "chat template"),
    ],
)
def test_another_runs_folder_is_refused_with_what_changed_and_how_to_go_on(toy, change, named):
    run = toy()
    before, word = run.run("run", *HALF), change(run)
    with pytest.raises(UsageError, match=f"{named} changed") as refusal:
        run.run("run", *SHORT, word)
    assert run.metrics("run") == before
    assert run.run("run", *SHORT, word, *str(refusal.value).split()[-2:])[-1][0] == 4


def test_the_same_files_in_another_place_resume(toy):
    run = toy()
    run.run("run", *HALF)
    model, rows = (
        shutil.move(run.folder / "model", run.folder / "m"),
        shutil.move(run.folder / "train.parquet", run.folder / "t"),
    )
    assert run.run("run", *SHORT, f"{MODEL}.path={model}", f"data.train_files={rows}")[-1][0] == 4


def test_a_second_run_in_a_folder_is_refused_while_the_first_lives(toy):
    run = toy()
    first = Checkpoints(TrainerConfig(default_local_dir=str(run.folder / "run")), None, {})
    with first.lock(), pytest.raises(UsageError, match="another run is using"):
        run.run("run", *SHORT)
    assert run.run("run", *SHORT)[-1][0] == 4


@pytest.mark.parametrize("name", ["actor/state/__0_0.distcp", "actor/state/.metadata", "trainer.json"])
def test_a_damaged_checkpoint_is_refused_with_its_file_and_the_last_sound_one(toy, name):
    run = toy()
    run.run("run", *SHORT)
    data = bytearray((file := run.folder / "run/global_step_4" / name).read_bytes())
    data[data.index(b"0.001") + 4 if name == "trainer.json" else len(data) // 2] ^= 2
    file.write_bytes(data)
    with pytest.raises(UsageError, match=f"{file} is damaged.*resume_from_path={run.folder}/run/global_step_2"):
        run.run("run", *SHORT)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_tensors_that_transformers_does_not_load_are_exported_unchanged(toy, lora_rank):
    run = toy("digits", "qwen3_5_moe")
    unused = {
        "mtp.fc.weight": torch.rand(4, 8).bfloat16(),
        "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.rand(2, 2),
    }
    unused["audio_head.weight"] = torch.rand(3)
    source = load_file(file := run.folder / "model/model.safetensors") | unused
    save_file(source, file, {"format": "pt"})
    run.run("run", *HALF, f"{MODEL}.lora_rank={lora_rank}")
    exported = run.weights("run", 2)
    assert same({key: exported[key] for key in unused}, unused)
    assert exported.keys() == source.keys()
    assert not same(exported, source)
    transformers.AutoModelForImageTextToText.from_pretrained(run.folder / "run/global_step_2/actor/huggingface")


def test_without_the_optimizer_in_load_contents_its_moments_start_anew(toy):
    run = toy()
    for name in ("whole", "weights"):
        run.run(name, *HALF)
    whole = run.run("whole", *SHORT)
    weights = run.run("weights", *SHORT, "actor_rollout_ref.actor.checkpoint.load_contents=[model]")
    assert whole[3] == weights[3]  # The third step's gradient is taken before its update.
    assert not same(run.weights("whole", 4), run.weights("weights", 4))


def test_the_saved_config_runs_again(toy):
    run = toy()
    metrics = run.run("run", *SHORT)
    assert yaml.safe_load((run.folder / "run/config.yaml").read_text())["data"]["train_batch_size"] == 4
    run_ppo(load_config("config", [f"trainer.default_local_dir={run.folder}/again"], str(run.folder / "run")))
    assert run.metrics("again") == metrics


@pytest.mark.parametrize("release", ["run", "run-of-the-second-release"])
def test_a_checkpoint_of_a_release_resumes_to_the_weights_that_it_did_then(tmp_path, monkeypatch, release):
    """Each ran these words for four steps, to the same weights. Its folder was kept as it was after the second."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))
    words = [*json.loads(Path("words.json").read_text()), f"trainer.default_local_dir={release}"]
    run_ppo(load_config("ppo_trainer", [*words, "trainer.max_ckpt_to_keep=1"]))
    now = load_file(f"{release}/global_step_4/actor/huggingface/model.safetensors")
    # Another machine rounds otherwise. A step moves 1e-3.
    torch.testing.assert_close(now, load_file("step_4.safetensors"), rtol=0, atol=1e-5)
    assert (steps_in(Path(release)), len(Path(release, "metrics.jsonl").read_text().splitlines())) == ([2, 4], 4)


def steps_in(folder):
    return sorted(int(step.name.rpartition("_")[2]) for step in folder.glob("global_step_*"))


@pytest.mark.parametrize(("frequency", "kept"), [("null", [4]), ("-1", [])])
def test_the_last_step_is_saved_unless_that_is_turned_off(toy, frequency, kept):
    run = toy()
    assert TrainerConfig().save_freq is None
    run.run("run", *SHORT, f"trainer.save_freq={frequency}")
    assert steps_in(run.folder / "run") == kept


def test_a_run_prunes_its_own_checkpoints_across_a_resume_and_no_others(toy):
    run, limit = toy(), "trainer.max_ckpt_to_keep=1"
    run.run("run", *HALF, limit)
    run.run("run", *SHORT, limit)
    assert steps_in(run.folder / "run") == [4]
    anew = [
        *SHORT,
        limit,
        "trainer.resume_mode=disable",
        f"{MODEL}.path={run.folder}/run/global_step_4/actor/huggingface",
    ]
    run.run("run", *anew, "trainer.total_training_steps=6", "trainer.save_freq=3")
    assert steps_in(run.folder / "run") == [4, 6]
    with pytest.raises(UsageError, match="would save its own step 4 there"):
        run.run("run", *anew)


def test_a_users_config_and_another_runs_files_are_kept(toy):
    run = toy()
    (folder := run.folder / "run").mkdir()
    (folder / "config.yaml").write_text(mine := "# Mine.\ndata: {seed: 3}\n")
    for _ in range(2):
        words = run.words("run", *HALF, "trainer.resume_mode=disable", f"trainer.rollout_data_dir={folder}/rows")
        run_ppo(load_config("config", words, str(folder), "ppo_trainer"))
    assert (folder / "config.yaml").read_text() == mine
    assert yaml.safe_load((folder / "config.1.yaml").read_text())["data"]["seed"] == 3
    assert sorted(file.name for file in (folder / "rows").iterdir()) == ["1.1.jsonl", "1.jsonl", "2.1.jsonl", "2.jsonl"]


def test_no_secret_is_stored_or_printed_and_the_saved_config_asks_for_it(toy, logs, monkeypatch):
    run, options = toy(), "+reward.custom_reward_function.reward_kwargs"
    (reward := run.folder / "reward.py").write_text("def compute_score(api_key, **_):\n    return len(api_key)")
    for steps, key in ((2, "zq_first_key"), (4, "zq_second_key")):
        monkeypatch.setenv("KEY", key)
        secrets = [f"{options}.api_key=${{oc.env:KEY}}", f"{options}.password=zq_typed_{steps}"]
        metrics = run.run("run", *SHORT, *secrets, f"trainer.total_training_steps={steps}", f"{REWARD}={reward}")
    assert metrics[-1][1]["critic/score/mean"] == len("zq_second_key")
    files = [file for file in (run.folder / "run").rglob("*") if file.is_file()]
    assert ([file for file in files if b"zq_" in file.read_bytes()], "zq_" in logs.text) == ([], False)
    assert printable("401 for zq_second_key") == "401 for [secret]"
    with pytest.raises(UsageError, match="password has no value"):
        load_config("config", [], str(run.folder / "run"))


class Runs:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("place", ["index", "data"])
def test_opening_a_checkpoint_runs_none_of_its_code(toy, place):
    run = toy()
    run.run("run", *HALF)
    (run.folder / "run/global_step_2/SHA256SUMS").unlink()
    state, code = run.folder / "run/global_step_2/actor/state", Runs(run.folder / "ran")
    if place == "index":
        (state / ".metadata").write_bytes(pickle.dumps(code))
    else:
        torch.distributed.checkpoint.save({"steps": code}, checkpoint_id=state, no_dist=True)
    with pytest.raises(UsageError, match="its index would run"):
        run.run("run", *SHORT)
    assert not (run.folder / "ran").exists()


def test_a_named_checkpoint_is_never_passed_over(toy):
    run = toy()
    run.run("run", *HALF)
    with pytest.raises(UsageError, match="Set resume_mode=resume_path"):
        run.run("other", *SHORT, f"trainer.resume_from_path={run.folder}/run/global_step_2")


def test_a_resume_names_a_reward_whose_file_was_edited(toy, logs):
    run = toy()
    for score, words in enumerate((HALF, SHORT)):
        (reward := run.folder / "reward.py").write_text(f"def compute_score(**_):\n    return {score}")
        run.run("run", *words, f"{REWARD}={reward}")
    assert "the content of reward.py (reward.custom_reward_function.path)" in logs.text


def test_stop_ids_that_only_hf_config_path_names_are_exported(toy):
    run = toy()
    other = shutil.copytree(run.folder / "model", run.folder / "other")
    (other / "generation_config.json").write_text('{"eos_token_id": [17, 3], "temperature": 0.6}')
    run.run("run", *HALF, f"{MODEL}.hf_config_path={other}")
    exported = run.folder / "run/global_step_2/actor/huggingface"
    assert transformers.GenerationConfig.from_pretrained(exported).eos_token_id == [17, 3]


def test_a_disk_that_fills_during_the_export_gets_a_message_and_leaves_no_part(toy):
    run = toy()
    run.run("run", *HALF)

    def fills(*_, **__):
        save_file({"weight": torch.ones(4)}, "/dev/full/model.safetensors")

    with mock.patch.object(transformers.PreTrainedModel, "save_pretrained", fills):  # noqa: SIM117
        with pytest.raises(UsageError, match=r"cannot save step 4 .* Earlier checkpoints are whole"):
            run.run("run", *SHORT)
    assert (steps_in(run.folder / "run"), (run.folder / "run/.partial").exists()) == ([2], False)
