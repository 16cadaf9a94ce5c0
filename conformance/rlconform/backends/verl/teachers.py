"""A scripted teacher for distillation, behind verl's own manager of teachers' answers."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from rlconform.backends.keys import under
from rlconform.backends.verl_like.checkout import Checkout
from rlconform.protocol.request import Settings
from rlconform.standins import StandIn, do_nothing

TEACHER = StandIn("teacher", "scripted answers in place of its servers")
Teach = Callable[[list[int], int], dict[str, Any]]  # From the ids and how many of the likeliest are asked for.


def teacher_keys(model: str) -> Settings:
    """One teacher on one device."""
    teacher = {"model_path": model, "inference.tensor_model_parallel_size": 1}
    return under("distillation", {"n_gpus_per_node": 1, "nnodes": 1, **under("teacher_models.teacher_model", teacher)})


def of_the_samples(samples: Sequence[dict[str, Any]]) -> Teach:
    def teach(ids: list[int], _: int) -> dict[str, Any]:
        (given,) = (each["teacher"] for each in samples if each["prompt"] + each["response"] == ids)
        return given

    return teach


def of_any_ids(ids: list[int], top_k: int) -> dict[str, Any]:
    """The tokens after each one's own are ever less likely."""
    ranks = range(max(top_k, 1))
    likeliest = [[(token + rank) % 256 if rank else token for rank in ranks] for token in ids[1:]]
    return {"ids": likeliest, "log_probs": [[-1.0 - rank for rank in ranks]] * len(likeliest)}


def scripted_teacher(stack: Checkout, teach: Teach) -> Any:
    """A patch under which the teacher's servers answer as `teach` does."""

    async def generate(*, prompt_ids: list[int], sampling_params: Settings, **_: Any) -> Any:
        given = teach(prompt_ids, sampling_params.get("prompt_logprobs") or 0)
        # As verl's servers do, it says at each place what follows, and has zeros at the last.
        width = len(given["ids"][0])
        fields = {"prompt_ids": [*given["ids"], [0] * width], "prompt_logprobs": [*given["log_probs"], [0.0] * width]}
        return stack.public("TokenOutput")(token_ids=[0], extra_fields=fields)

    return TEACHER.patch(
        stack.public("MultiTeacherModelManager"),
        __init__=do_nothing,
        get_client=mock.Mock(return_value={"default": mock.Mock(generate=generate)}),
    )
