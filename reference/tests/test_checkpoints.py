"""A run is never lost, and never silently changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from conftest import same
from safetensors.torch import load_file, save_file

from rlref.config import load_config
from rlref.config.schema import TrainerConfig
from rlref.errors import UsageError
from rlref.main_ppo import run_ppo
from rlref.training.checkpoint import Checkpoints

MODEL = "actor_rollout_ref.model"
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


def test_a_checkpoint_of_the_first_release_resumes_to_the_weights_that_it_did_then(tmp_path, monkeypatch):
    """That release ran these words for four steps. Its folder was kept as it was after the second."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))
    run_ppo(load_config("ppo_trainer", json.loads(Path("words.json").read_text())))
    now, then = load_file("run/global_step_4/actor/huggingface/model.safetensors"), load_file("step_4.safetensors")
    torch.testing.assert_close(now, then, rtol=0, atol=1e-5)  # Another machine rounds otherwise. A step moves 1e-3.
