"""A scripted teacher for distillation, behind verl's own manager of teachers' answers."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

from rlconform.backends.keys import under
from rlconform.backends.verl_like.checkout import Checkout
from rlconform.protocol.request import Settings
from rlconform.standins import StandIn, do_nothing

TEACHER = StandIn("teacher", "scripted answers in place of its servers")


def teacher_keys(model: str) -> Settings:
    """One teacher on one device."""
    teacher = {"model_path": model, "inference.tensor_model_parallel_size": 1}
    return under("distillation", {"n_gpus_per_node": 1, "nnodes": 1, **under("teacher_models.teacher_model", teacher)})


def scripted_teacher(stack: Checkout, samples: Sequence[dict[str, Any]]) -> Any:
    """A patch under which the teacher's servers give each sample's `teacher` field."""

    async def generate(*, prompt_ids: list[int], **_: Any) -> Any:
        (given,) = (sample["teacher"] for sample in samples if sample["prompt"] + sample["response"] == prompt_ids)
        # As verl's servers do, it says at each place what follows, and has zeros at the last.
        width = len(given["ids"][0])
        fields = {"prompt_ids": [*given["ids"], [0] * width], "prompt_logprobs": [*given["log_probs"], [0.0] * width]}
        return stack.public("TokenOutput")(token_ids=[0], extra_fields=fields)

    return TEACHER.patch(
        stack.public("MultiTeacherModelManager"),
        __init__=do_nothing,
        get_client=mock.Mock(return_value={"default": mock.Mock(generate=generate)}),
    )
