"""A config means the same by every route, and nothing in it is silently ignored or misread."""

from dataclasses import replace
from typing import Any

from rlconform.protocol import Unsupported
from rlconform.protocol.startup import Configure, Launch, Wire
from rlconform.rules.shared import checkpoints as edits
from rlconform.rules.shared.batches import MODES
from rlconform.rules.shared.settings import LOSS
from rlconform.rules.wiring.parts import ENTRYPOINTS, UNTRUSTED, custom_code_that_ran
from rlconform.testing import Backend, Workspace, cases, expect, require, rule

CONFIG_DOCS = "verl's config reference"
ACTOR, ROLLOUT, OPTIMIZER = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "actor_rollout_ref.actor.optim"

# Each value differs from its default and from its neighbours, so that a dropped or crossed key shows.
VALUES: dict[str, dict[str, Any]] = {
    ACTOR: {
        "ppo_mini_batch_size": 8,
        "ppo_epochs": 3,
        "shuffle": True,
        "loss_agg_mode": "seq-mean-token-sum",
        "clip_ratio": 0.15,
        "clip_ratio_low": 0.1,
        "clip_ratio_high": 0.28,
        "clip_ratio_c": 10.0,
        "entropy_coeff": 0.01,
        "use_kl_loss": True,
        "kl_loss_coef": 0.0,
        "kl_loss_type": "k2",
    },
    OPTIMIZER: {"lr": 3e-05, "weight_decay": 0.0, "betas": [0.8, 0.95], "clip_grad": 0.5, "lr_warmup_steps_ratio": 0.1},
    ROLLOUT: {"n": 5, "temperature": 0.7, "top_p": 0.9, "top_k": 20, "ignore_eos": True},
    "critic": {"ppo_mini_batch_size": 4, "ppo_epochs": 2, "cliprange_value": 0.3},
    "algorithm": {"adv_estimator": "rloo", "gamma": 0.99, "lam": 0.95, "use_kl_in_reward": True, "kl_penalty": "abs"},
}
KEYS = {section: list(values) for section, values in VALUES.items()}

# A key that takes a name, with a name that it takes and a slip of the finger.
NAMES = {
    "algorithm.adv_estimator": ("rloo", "rlooo"),
    "algorithm.kl_penalty": ("k3", "k4"),
    "algorithm.kl_ctrl.type": ("adaptive", "adaptiv"),
    f"{ACTOR}.kl_loss_type": ("k3", "k4"),
    f"{ACTOR}.loss_agg_mode": ("token-mean", "token_mean"),
    f"{ACTOR}.policy_loss.loss_mode": ("gspo", "gpso"),
    f"{OPTIMIZER}.lr_scheduler_type": ("cosine", "cosin"),
}
FLAGS = {ACTOR: "use_kl_loss", ROLLOUT: "ignore_eos", "algorithm": "use_kl_in_reward"}


def keys_of(read: dict[str, Any], section: str) -> list[str]:
    """Those of the section's that the stack has."""
    return [key for key in KEYS[section] if f"{section}.{key}" not in read.get("lacking", ())]


def section_of(read: dict[str, Any], section: str) -> dict[str, Any]:
    if read[section] is None:
        raise Unsupported(f"the stack has no dataclass for {section}")
    if not (values := {key: value for key, value in read[section].items() if key in keys_of(read, section)}):
        raise Unsupported(f"the stack has no key of those asked for in {section}")
    return values


@rule("config.routes-agree", source=CONFIG_DOCS)
@cases(route=("command", "yaml", "dataclass"), section=VALUES)
def routes_agree(backend: Backend, route: str, section: str) -> None:
    """A value arrives unchanged in its section's dataclass, from the command line, a YAML file or the constructor.

    A key that is dropped or overwritten on one route gives a run that differs from its own config.
    """
    read = backend.call(Configure(route=route, sections=VALUES, keys=KEYS))
    expect(section, section_of(read, section), {key: VALUES[section][key] for key in keys_of(read, section)})


@rule("config.defaults-agree", level="should", source=CONFIG_DOCS)
@cases(section=VALUES)
def defaults_agree(backend: Backend, section: str) -> None:
    """A section's dataclass has the same defaults as its YAML file.

    Tests and recipes that build the dataclass otherwise run another algorithm than the command line does.
    """
    composed, constructed = (backend.call(Configure(route=r, sections={}, keys=KEYS)) for r in ("command", "dataclass"))
    # An adapter has to set these to start the stack at all.
    keys = [key for key in keys_of(composed, section) if key not in ("adv_estimator", "lr")]
    own, right = ({key: section_of(read, section).get(key) for key in keys} for read in (constructed, composed))
    expect("defaults", own, right)


@rule("config.defaults-accepted", source=CONFIG_DOCS)
@cases(entrypoint=("v0", "v1", "sft"))
def defaults_accepted(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """A command line that gives only paths and sizes passes the stack's own validation.

    A default that its own check refuses, or a YAML key that its dataclass lacks, stops every new user.
    """
    backend.call(Launch(entrypoint=entrypoint, model=files.checkpoint("llama"), command=[]))


@rule("config.names-accepted", source=CONFIG_DOCS, keys=LOSS)
@cases(mode=MODES)
def names_accepted(backend: Backend, mode: str) -> None:
    """The config accepts every aggregation mode that the stack implements.

    A list of valid names that is kept by hand falls behind the code.
    """
    backend.require_offered("modes", mode)
    read = backend.call(
        Configure(route="dataclass", sections={ACTOR: {"loss_agg_mode": mode}}, keys={ACTOR: ["loss_agg_mode"]})
    )
    expect("mode", section_of(read, ACTOR)["loss_agg_mode"], mode)


@rule("config.unknown-key", source="Hydra's struct mode")
@cases(entrypoint=lambda scope: (scope.trainer, "sft"), key=("data.train_batch_sise", "trainer.total_epoch"))
def unknown_key(backend: Backend, files: Workspace, entrypoint: str, key: str) -> None:
    """A misspelt key is refused by name.

    Accepted, it leaves the default in force while the command line says otherwise.
    """
    control = Launch(entrypoint=entrypoint, model=files.checkpoint("llama"), command=[])
    reply = backend.attempt(replace(control, command=[f"{key}=2"]), control=control, cause=key.rpartition(".")[2])
    require(reply.refusal, f"the misspelt key {key} was accepted", expected="a refusal", observed="a run")


@rule("config.unknown-name", source=CONFIG_DOCS)
@cases(entrypoint=["v1"], key=NAMES)
def unknown_name(backend: Backend, files: Workspace, entrypoint: str, key: str) -> None:
    """A misspelt name of an estimator, loss, mode or schedule is refused before any model is loaded.

    Found at the first update, it has cost a cluster's start and a rollout.
    """
    model, valid = files.checkpoint("llama"), [f"{key}={name}" for key, (name, _) in NAMES.items()]
    valid += ["algorithm.use_kl_in_reward=true", f"{ACTOR}.use_kl_loss=true"]
    control, misspelt = Launch(entrypoint=entrypoint, model=model, command=valid), NAMES[key][1]
    asked = replace(control, command=[*valid, f"{key}={misspelt}"])
    reply = backend.attempt(asked, control=control, cause=f"{misspelt}|{key.rpartition('.')[2]}")
    require(reply.refusal, f"{key}={misspelt} passes validation", expected="a refusal", observed="a run")


@rule("config.boolean-trust", source="YAML 1.2 and Hydra's grammar, in which `no` and a quoted `false` are text")
@cases(entrypoint=ENTRYPOINTS, value=("no", "false"))
def boolean_trust(backend: Backend, files: Workspace, entrypoint: str, value: str) -> None:
    """Text in `model.trust_remote_code` is refused or read as false.

    In Python any text is true, so that `trust_remote_code=no` would run the checkpoint's code.
    """
    model = {"path": files.checkpoint("llama", edits.custom_code), "trust_remote_code": value}
    control = Wire(entrypoint=entrypoint, model={"path": files.checkpoint("llama")})
    reply = backend.attempt(replace(control, model=model), control=control, cause=UNTRUSTED)
    expect("set of untrusted modules that ran", custom_code_that_ran(reply.output), [])


@rule("config.boolean-flag", source="YAML 1.2 and Hydra's grammar, in which `no` and a quoted `false` are text")
@cases(section=FLAGS)
def boolean_flag(backend: Backend, section: str) -> None:
    """Text in any other flag is refused or read as false, too.

    `use_kl_loss=no` must not turn the loss on.
    """
    flag = FLAGS[section]
    control = Configure(route="command", sections=VALUES, keys=KEYS)
    section_of(backend.call(control), section)
    asked = Configure(route="command", sections={section: {flag: "no"}}, keys={section: [flag]})
    reply = backend.attempt(asked, control=control, cause=f"{flag}|bool")
    value = False if reply.refusal else section_of(reply.answer, section).get(flag)
    require(not value, f"{section}.{flag}=no reads as true", expected="false, or a refusal", observed=value)


OVERRIDES = {
    "flat": ("llama", {"attention_dropout": 0.25}, "hf_config.attention_dropout"),
    "model-config": ("llama", {"model_config": {"attention_dropout": 0.25}}, "hf_config.attention_dropout"),
    "nested": ("qwen3_5", {"text_config": {"attention_dropout": 0.25}}, "hf_config.text_config.attention_dropout"),
}


def read_model_config(backend: Backend, entrypoint: str, model: dict[str, Any], *attributes: str) -> list[Any]:
    wired = backend.call(Wire(entrypoint=entrypoint, model=model, read=attributes))
    return list(wired["read"]["engine"].values())


@rule("config.override-config", source=CONFIG_DOCS)
@cases(entrypoint=("sft", "worker"), form=OVERRIDES)
def override_config(backend: Backend, files: Workspace, entrypoint: str, form: str) -> None:
    """`model.override_config` changes the config that the engine builds its model from.

    It is how dropout is turned off and a context is lengthened.
    """
    model_type, overrides, attribute = OVERRIDES[form]
    model = {"path": files.checkpoint(model_type), "override_config": overrides}
    expect(attribute, read_model_config(backend, entrypoint, model, attribute), [0.25])


@rule("config.hf-config-path", source=CONFIG_DOCS)
@cases(entrypoint=("sft", "worker"))
def hf_config_path(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The model config and the generation config come from `model.hf_config_path`, and the weights from `model.path`.

    It is how a checkpoint that cannot be edited gets another config.
    """
    model = {"path": files.checkpoint("llama"), "hf_config_path": files.checkpoint("llama", edits.other_config)}
    attributes = ("hf_config.initializer_range", "generation_config.max_new_tokens", "local_path")
    expect(
        ", ".join(attributes), read_model_config(backend, entrypoint, model, *attributes), [0.125, 77, model["path"]]
    )


@rule("config.external-lib", source=CONFIG_DOCS)
@cases(entrypoint=("sft", "worker"))
def external_lib(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """The module in `model.external_lib` is imported before the model is built.

    It registers architectures and patches kernels. Without it, the stock model trains.
    """
    model = {"path": files.checkpoint("llama"), "external_lib": "external_library"}
    output = backend.output_of(Wire(entrypoint=entrypoint, model=model))
    expect("set of modules that ran", custom_code_that_ran(output), ["library"])
