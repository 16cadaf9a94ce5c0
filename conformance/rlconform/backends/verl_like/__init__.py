"""What the adapters of verl and of the reference share, since both have verl's Hydra config and public names."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from rlconform.adapting.adapter import Adapter
from rlconform.protocol.offers import Description
from rlconform.protocol.request import Settings
from rlconform.standins.speedups import speed_up_configs


def answered_by(path: str) -> Any:
    """A method that passes its call on to that of a part, such as `_maths.kl`."""
    return lambda adapter, *args, **kwargs: attrgetter(path)(adapter)(*args, **kwargs)


class VerlLike(Adapter):
    """A subclass creates the parts: `_stack` is a `Checkout`, and each of the others a `Part` over that."""

    _stack: Any
    is_stateless = True

    configure = answered_by("_configs.configure")
    unread_schema_keys = answered_by("_configs.unread_schema_keys")
    launch = answered_by("_startup.launch")
    wire = answered_by("_startup.wire")
    choose_builder = answered_by("_startup.choose_builder")
    sft_dataset = answered_by("_startup.sft_dataset")
    place = answered_by("_devices.place")
    device_index = answered_by("_devices.device_index")
    build_tokens = answered_by("_tokens.build_tokens")
    parse_calls = answered_by("_tokens.parse_calls")
    rollout = answered_by("_tokens.rollout")
    advantage = answered_by("_maths.advantage")
    policy_loss = answered_by("_maths.policy_loss")
    aggregate = answered_by("_maths.aggregate")
    kl = answered_by("_maths.kl")
    kl_controller = answered_by("_maths.kl_controller")
    value_loss = answered_by("_maths.value_loss")
    from_logits = answered_by("_maths.from_logits")
    importance_weights = answered_by("_maths.importance_weights")
    rejection_mask = answered_by("_maths.rejection_mask")
    own_settings = answered_by("_maths.own_settings")
    update = answered_by("_training.update")
    train = answered_by("_training.train")
    run_job = answered_by("_training.run_job")
    list_settings = answered_by("_training.list_settings")
    score_answer = answered_by("_training.score_answer")
    compose_command = answered_by("_scripts.compose_command")
    rehearse = answered_by("_scripts.rehearse")

    # The hooks. The parts call them here, so that a subclass may override them.
    estimate = answered_by("_maths.estimate")
    loss_of = answered_by("_maths.loss_of")
    through_trainer = answered_by("_maths.through_trainer")

    def needs_of(self, name: str) -> Settings:
        """The config keys without which an estimator or a loss does not run."""
        return {}

    def compose(self, name: str, command: Sequence[str] = (), folder: str | None = None) -> Any:
        return self._stack.compose(name, command, folder)

    def describe(self) -> Description:
        speed_up_configs()
        return super().describe() | {"config": "verl"}
