"""What the reference takes over from verl, held to verl itself."""

import json
from pathlib import Path

import hydra
import pytest
import torch
import verl
from omegaconf import OmegaConf
from verl.trainer.ppo import metric_utils, rollout_corr_helper

from rlref import algorithms
from rlref.config import PPOConfig, SFTConfig, load_config, omega_conf_to_dataclass
from rlref.config.schema import RolloutCorrectionConfig
from rlref.config.section import defaults
from rlref.config.verl_keys import settle_verl_keys
from rlref.errors import UsageError
from rlref.tokens.tools import Call, load_tools, run_call, tools_of
from rlref.training.ppo import Trial
from rlref.training.reporting import validation_metrics

SCHEMAS = {"ppo_trainer": PPOConfig, "sft_trainer_engine": SFTConfig}
HANDED_ON = ("ray_init.", "teacher_models.", "_nsight_options.")  # verl, too, takes any key in these.


def verls(name):
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose(name)


def leaves(values, prefix=""):
    for name, value in values.items():
        if value and isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield f"{prefix}{name}"


@pytest.mark.parametrize("name", SCHEMAS)
def test_verls_whole_config_is_accepted_as_a_file(tmp_path, name):
    OmegaConf.save(verls(name), tmp_path / "theirs.yaml")
    config = load_config("theirs", ["data.train_files=a"], str(tmp_path))
    assert omega_conf_to_dataclass(config, SCHEMAS[name]).data.train_files == "a"


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_of_its_keys_is_refused_when_it_is_misspelt(name):
    known, accepted = defaults(SCHEMAS[name]), []
    for key in leaves(OmegaConf.to_container(verls(name))):
        try:
            settle_verl_keys(config := OmegaConf.from_dotlist([f"{key}x=1"]), known)
            omega_conf_to_dataclass(config, SCHEMAS[name])
        except UsageError as error:
            assert "no such key" in str(error), key  # noqa: PT017
        else:
            accepted.append(key)
    assert [key for key in accepted if not any(part in key for part in HANDED_ON)] == []


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("threshold", [1.3, "0.8_1.3"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights_and_rejection_masks_are_verls(level, threshold, normalize):
    rng = torch.Generator().manual_seed(0)
    old, sampled = torch.rand(2, 64, 5, generator=rng)
    mask = (torch.arange(5) <= torch.arange(64)[:, None] % 5).long()
    for criterion in rollout_corr_helper.SUPPORTED_ROLLOUT_RS_OPTIONS:
        options = {"rollout_is": level, "rollout_is_threshold": threshold, "rollout_is_batch_normalize": normalize}
        options |= {"rollout_rs": criterion, "rollout_rs_threshold": "0.9_1.4" if "k1" in criterion else 0.1}
        weights, kept, _ = rollout_corr_helper.compute_rollout_correction_and_rejection_mask(
            old, sampled, mask, **options
        )
        arguments = old, sampled, mask, RolloutCorrectionConfig(**options)
        torch.testing.assert_close(
            algorithms.compute_rollout_is_weights(*arguments), weights.batch["rollout_is_weights"]
        )
        assert torch.equal(algorithms.compute_rollout_rejection_mask(*arguments), kept.bool())
        assert 0 < kept.sum() < mask.sum()


def test_validation_metrics_are_verls():
    votes = [*"aabcb", *"cbccd"]
    right = [float(vote == "b") for vote in votes]
    trials = [
        Trial([], [], [], source="s", scores={"score": a, "acc": a, "pred": v})
        for a, v in zip(right, votes, strict=True)
    ]
    ours = {key.partition("/acc/")[2]: value for key, value in validation_metrics(trials, 5).items() if "/acc/" in key}
    theirs = metric_utils.process_validation_metrics(["s"] * 10, [*"0000011111"], {"acc": right, "pred": votes})
    assert ours == pytest.approx(dict(theirs["s"]["acc"]))


def test_a_tool_written_for_verl_runs(tmp_path):
    parameters = {"type": "object", "properties": {}, "required": []}
    schema = {"type": "function", "function": {"name": "plain", "description": "", "parameters": parameters}}
    tool = {"class_name": "verl.tools.base_tool.BaseTool", "config": {"type": "native"}, "tool_schema": schema}
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    tools = tools_of({}, load_tools(None, str(tmp_path / "tools.yaml")), None, rewards := [])
    text, _ = run_call(Call("plain", {}), tools)
    assert (tools["plain"].schema, text.startswith("Error"), rewards) == (schema, False, [0])
