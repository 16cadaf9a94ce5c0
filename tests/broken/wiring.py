from broken.fault import Fault

MODEL, MAIN, FAMILIES, SCHEMA = "config/model.py", "main_ppo.py", "tokens/families.py", "config/schema.py"


def v1_builds_its_own(changes):
    """As verl did before PR 7220."""
    line = "omega_conf_to_dataclass(self.config.actor_rollout_ref.model)"
    return MAIN, line, f"omega_conf_to_dataclass({{**self.config.actor_rollout_ref.model, {changes}}})"


def reward_gets(tokenizer):
    call = "RewardManager(settings, tokenizer)"
    load = "__import__('transformers').AutoTokenizer.from_pretrained"
    return "training/ppo.py", call, f"RewardManager(settings, {load}({tokenizer}))"


FAULTS = [
    Fault(
        "wiring.plain-load",
        "the pad token is overwritten",
        *(MODEL, "if tokenizer.pad_token_id is None:", "if True:"),
    ),
    Fault("wiring.tokenizer-path", "v1 ignores it", *v1_builds_its_own("'tokenizer_path': None")),
    Fault("wiring.config-subclass", "v1 ignores it", *v1_builds_its_own("'_target_': 'rlref.config.HFModelConfig'")),
    Fault("wiring.chat-template", "v1 ignores it", *v1_builds_its_own("'custom_chat_template': None")),
    Fault("wiring.use-shm", "v1 ignores it", *v1_builds_its_own("'use_shm': False")),
    Fault(
        "wiring.trust-source",
        "v1 reads the data key",
        *v1_builds_its_own("'trust_remote_code': self.config.data.trust_remote_code"),
        cases="v1",
    ),
    Fault(
        "wiring.use-fast-default",
        "use_fast is forced on",
        *(MODEL, "from_pretrained(source, trust", "from_pretrained(source, use_fast=True, trust"),
    ),
    Fault(
        "wiring.reward-tokenizer",
        "the reward loads from the weights' folder",
        *reward_gets("config.actor_rollout_ref.model.path"),
    ),
    Fault(
        "wiring.reward-trust",
        "the reward always trusts",
        *reward_gets("config.actor_rollout_ref.model.path, trust_remote_code=True"),
    ),
    Fault(
        "wiring.trust-config",
        "the config is always trusted",
        *(MODEL, "trust_remote_code=self.trust_remote_code)", "trust_remote_code=auto_class is AutoConfig)"),
    ),
    Fault("wiring.trust-legacy-key", "the data key gets no answer", SCHEMA, "if self.trust_remote_code:", "if False:"),
    Fault("wiring.substitution-warning", "no warning", MODEL, "if custom and not self.trust_remote_code:", "if False:"),
    Fault("wiring.pad-token", "no repair", MODEL, "tokenizer.pad_token = tokenizer.eos_token", "pass"),
    Fault("wiring.processor-template", "no fallback", MODEL, " or self.tokenizer.chat_template\n", "\n"),
    Fault(
        "wiring.processor-kept",
        "only the tokenizer's folder is searched",
        *(MODEL, "dict.fromkeys((tokenizer_source, self.local_path))", "[tokenizer_source]"),
    ),
    Fault("wiring.datasets", "the limits are crossed", MAIN, "data.val_max_samples", "data.train_max_samples"),
    Fault("family.known-type", "a type is missing", FAMILIES, '"qwen3 qwen3_moe"', '"qwen3"'),
    Fault("family.upgrade", "Qwen3.5 has no upgrade", FAMILIES, '_text", "qwen3vl"', '_text"', raises=True),
    Fault("family.upgrade", "to the wrong family", FAMILIES, '_text", "qwen3vl"', '_text", "vldefault"'),
    Fault("family.upgrade-logged", "it is silent", FAMILIES, 'logger.info("A multimodal', 'logger.debug("A multimodal'),
    Fault(
        "family.mismatch",
        "every text family upgrades",
        *(FAMILIES, "upgrade: str | None = None", "upgrade: str | None = 'vldefault'"),
    ),
    Fault(
        "family.unknown-type",
        "a prefix counts",
        *(FAMILIES, ".lower() in family.model_types:", ".lower().startswith(tuple(family.model_types)):"),
        cases="none",
    ),
    Fault(
        "family.type-decides",
        "the name is consulted",
        *(FAMILIES, "family = _named(model_family)", "family = _named(model_family); named = tokenizer.name_or_path"),
        *(FAMILIES, "    return family.builder(", "    return (type('X', (Text,), {}) if named else family.builder)("),
    ),
]
