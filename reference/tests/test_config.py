import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import tokenizers
import torch
import transformers

from rlref.algorithms import ADV_ESTIMATOR_REGISTRY, KL_ESTIMATORS, LOSS_AGG_MODES, POLICY_LOSS_REGISTRY
from rlref.config import HFModelConfig, PPOConfig, SFTConfig, load_config, omega_conf_to_dataclass
from rlref.config.section import defaults
from rlref.errors import UsageError

ACTOR = "actor_rollout_ref.actor"
FOR_VERL = f"""
algorithm.adv_estimator=grpo data.train_batch_size=1024 data.filter_overlong_prompts=True data.truncation='error'
actor_rollout_ref.model.use_remove_padding=True {ACTOR}.ppo_micro_batch_size_per_gpu=32 {ACTOR}.use_kl_loss=True
{ACTOR}.kl_loss_type=low_var_kl {ACTOR}.entropy_coeff=0 {ACTOR}.fsdp_config.param_offload=False {ACTOR}.grad_clip=0.5
actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.tensor_model_parallel_size=2 actor_rollout_ref.rollout.n=5
actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32 actor_rollout_ref.ref.fsdp_config.param_offload=True
+actor_rollout_ref.rollout.engine_kwargs.vllm.swap_space=4 +data.apply_chat_template_kwargs.enable_thinking=False
actor_rollout_ref.model.lora_rank=0 actor_rollout_ref.model.lora.alpha=16 algorithm.filter_groups.metric=acc
trainer.critic_warmup=0 trainer.logger=["console","wandb"] trainer.nnodes=1
""".split()


def settings(*words):
    return omega_conf_to_dataclass(load_config("ppo_trainer", words), PPOConfig)


def test_a_command_line_for_verl_works_and_its_idle_keys_are_listed_once(logs):
    config = settings(*FOR_VERL)
    assert (config.actor_rollout_ref.rollout.n, config.actor_rollout_ref.actor.optim.clip_grad) == (5, 0.5)
    assert config.data.apply_chat_template_kwargs == {"enable_thinking": False}
    (line,) = logs.messages
    assert "actor_rollout_ref.model.use_remove_padding, " in line


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("algorithm.adv_estimator=rlooo", "algorithm.adv_estimator: .* Did you mean 'rloo'"),
        (f"{ACTOR}.kl_loss_type=k4", "Did you mean 'k[123l]'"),
        ("data.train_batch_sise=2", "Did you mean 'data.train_batch_size'"),
        ("actor_rollout_ref.rollout.gpu_memory_utilisation=0.5", "Did you mean '.*gpu_memory_utilization'"),
        ("reward.reward_model.enable=true", "reward.reward_model.enable: the reference lacks this"),
        ("actor_rollout_ref.model.lora.rank=8", "would change the result"),
        ("+reward_model.reward_kwargs.overlong_buffer_cfg.enable=true", "only dapo applies"),
        (f"{ACTOR}.qat.enable=true", "would change the result"),
        ("algorithm.filter_groups.enabel=true", "Did you mean 'algorithm.filter_groups.enable'"),
        ("actor_rollout_ref.model.lora.rnak=8", "Did you mean 'actor_rollout_ref.model.lora.rank'"),
        (f"{ACTOR}.profiler.enabel=true", f"Did you mean '{ACTOR}.profiler.enable'"),
        ("actor_rollout_ref.acter.profiler.enable=true", "no such key"),
        ("+reward_model.overlong_buffer.lenn=3", "Did you mean 'len'"),
        (f"{ACTOR}.checkpoint.load_contents=[modl]", "expected some of model"),
        ("actor_rollout_ref.rollout.agent.default_agent_loop=mine", "default_agent_loop: 'mine' is not a known value"),
        ("+actor_rollout_ref.rollout.engine_kwargs.vllm.override_generation_config.min_p=0.1", "would change"),
        ("algorithm.rollout_correction.rollout_rs=token_k1", "rollout_rs_threshold: expected a number"),
        ("algorithm.rollout_correction.rollout_is_threshold=2.0_0.5", "rollout_is_threshold: expected a number"),
        ("algorithm.rollout_correction.loss_type=reinforce", "needs bypass_mode"),
        ("data.gen_batch_size=7", "only algorithm.filter_groups"),
        ("trainer.use_v1=no", "trainer.use_v1: expected true or false"),
        (f"{ACTOR}.ppo_mini_batch_size=7", "does not divide data.train_batch_size"),
        ("data.train_files=a,b", "Ambiguous|quotes"),
    ],
)
def test_a_mistake_is_named_with_its_fix(word, message):
    with pytest.raises(UsageError, match=message):
        settings(word)


def test_the_critic_follows_the_actor_until_it_is_set():
    config = settings(f"{ACTOR}.ppo_mini_batch_size=8", "actor_rollout_ref.model.path=m", "critic.ppo_epochs=2")
    assert (config.critic.ppo_mini_batch_size, config.critic.model["path"], config.critic.ppo_epochs) == (8, "m", 2)


def test_verls_other_spellings_have_their_effect():
    actor = settings(f"+{ACTOR}.policy_loss.tau_pos=2", f"{ACTOR}.optim.warmup_style=cosine").actor_rollout_ref.actor
    assert (actor.tau_pos, actor.optim.lr_scheduler_type) == (2, "cosine")


def keys_of(section, prefix=""):
    for name, value in section.items():
        yield prefix + name
        yield from keys_of(value, f"{prefix}{name}.") if isinstance(value, dict) else ()


def test_each_key_that_the_manual_names_is_one_of_ours_or_of_verls(fixtures):
    prose = re.sub(r"(?s)```.*?```", "", (fixtures.parent / "docs/training.md").read_text("utf-8"))
    named = set(re.findall(r"`\+?([a-z_]+(?:\.[a-z_]+)+)[`=]", prose))
    named = {key for key in named if not re.match(r"rlref\.|extra_info\.|.*\.(jsonl?|yaml)$", key)}

    def is_known(key):
        ours = [f".{own}" for schema in (PPOConfig, SFTConfig) for own in keys_of(defaults(schema))]
        if any(own.endswith(f".{key}") for own in ours):
            return True
        for section in ("", "actor_rollout_ref.", f"{ACTOR}.", "actor_rollout_ref.rollout."):
            with suppress(UsageError):
                return bool(load_config("ppo_trainer", [f"++{section}{key}=1"]))
        return False

    assert not is_known("trainer.save_frequency")
    assert (len(named) > 20, [key for key in named if not is_known(key)]) == (True, [])


@pytest.mark.parametrize(
    ("key", "registry", "variant"),
    [
        ("algorithm.adv_estimator", ADV_ESTIMATOR_REGISTRY, "_vectorized"),
        (f"{ACTOR}.policy_loss.loss_mode", POLICY_LOSS_REGISTRY, ""),
        (f"{ACTOR}.loss_agg_mode", LOSS_AGG_MODES, ""),
        ("algorithm.kl_penalty", KL_ESTIMATORS, "+"),
    ],
)
def test_the_manual_lists_exactly_the_values_that_a_key_takes(fixtures, key, registry, variant):
    (row,) = re.findall(rf"(?m)^\| `{key}`[^|]*\|(.*)", (fixtures.parent / "docs/training.md").read_text("utf-8"))
    assert set(re.findall(r"`(.+?)`", row)) - {variant} == {name.removesuffix(variant) for name in registry}


def test_clip_ratio_sets_both_sides_and_grad_clip_the_critics_too():
    config = settings(f"{ACTOR}.clip_ratio=0.1", "critic.grad_clip=3")
    actor, ratios = config.actor_rollout_ref.actor, torch.tensor([[0.85, 1.15]])
    inputs = {"old_log_prob": 0 * ratios, "log_prob": ratios.log(), "response_mask": ratios > 0}
    _, metrics = POLICY_LOSS_REGISTRY["vanilla"](**inputs, advantages=torch.tensor([[-1.0, 1.0]]), config=actor)
    assert (metrics["actor/pg_clipfrac"], config.critic.optim.clip_grad) == (1, 3)


@pytest.mark.parametrize("text", ["- a", "data: 3", "data: {seed: '${nowhere}'}", "a: [", "data:\n"])
def test_a_yaml_file_that_is_no_config_gets_a_message(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UsageError):
        omega_conf_to_dataclass(load_config("mine", [], str(tmp_path), "ppo_trainer"), PPOConfig)


def test_a_tokenizer_without_latin_letters_or_digits_loads_and_a_folder_without_one_does_not(checkpoint, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"あ": 0, "</s>": 1}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "kana")
    assert HFModelConfig(path=checkpoint("llama"), tokenizer_path=str(tmp_path / "kana")).tokenizer.encode("あ") == [0]
    shutil.copy(f"{checkpoint('qwen3_5')}/config.json", tmp_path)
    with pytest.raises(UsageError, match="no tokenizer files"):
        HFModelConfig(path=str(tmp_path))


@pytest.mark.parametrize("first_line", ["defaults: [ppo_trainer, _self_]", "# No defaults."])
def test_a_yaml_file_extends_the_defaults(tmp_path, first_line):
    (tmp_path / "mine.yaml").write_text(f"\ufeff{first_line}\r\ndata:\r\n  seed: 3\r\n", newline="")
    config = load_config("mine", ["data.shuffle=false"], str(tmp_path), "ppo_trainer")
    assert (config.data.seed, config.data.shuffle, config.data.train_batch_size) == (3, False, 1024)


def test_the_command_ends_with_one_message_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "rlref.main_ppo", "actor_rollout_ref.model.path=./missing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("error: actor_rollout_ref.model.path: ")


def test_without_a_tokenizer_only_the_configs_are_loaded(checkpoint):
    config = HFModelConfig(path=checkpoint("qwen3_5"), load_tokenizer=False)
    assert (config.tokenizer, config.processor, config.hf_config.model_type) == (None, None, "qwen3_5")


def test_a_damaged_checkpoint_is_blamed_on_its_key(checkpoint, tmp_path):
    shutil.copytree(checkpoint("llama"), tmp_path / "other")
    (tmp_path / "other/tokenizer_config.json").write_text("{")
    with pytest.raises(UsageError, match=r"^tokenizer_path: cannot load"):
        HFModelConfig(path=checkpoint("llama"), tokenizer_path=str(tmp_path / "other"))
