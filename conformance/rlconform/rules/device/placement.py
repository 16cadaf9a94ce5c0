"""The choice of a device, on simulated hosts, and results that stay on the one that was chosen."""

from dataclasses import replace

from rlconform.oracles.losses import POLICY_LOSSES
from rlconform.protocol.startup import DeviceIndex, Place
from rlconform.rules.advantage.estimators import ESTIMATORS, estimate
from rlconform.rules.loss import policy as loss_rules
from rlconform.rules.shared.batches import INPUTS
from rlconform.rules.update.experiment import Experiment, Setup
from rlconform.testing import Backend, Oracle, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.evidence import current_evidence

RAY_RESOURCES = "Ray's names for accelerators, and its handling of visible devices"
RESOURCES = {"cuda": "GPU", "npu": "NPU"}


@rule("device.choice", source=RAY_RESOURCES)
@cases(entrypoint=("v0", "v1", "sft"), host=RESOURCES)
def choice(backend: Backend, files: Workspace, entrypoint: str, host: str) -> None:
    """With no device named, every entrypoint takes the host's accelerator, and asks Ray for that resource.

    An NPU job that asks for GPUs waits for ever. The host is simulated.
    """
    placed = backend.call(Place(entrypoint=entrypoint, model=files.checkpoint("llama"), host=host))
    expect("device", placed["device"], host)
    if placed["resources"] is not None:
        expect("accelerators asked of Ray", [name for name in placed["resources"] if name != "CPU"], [RESOURCES[host]])


@rule("device.cpu-host", level="should", source="A device that is not there cannot be used")
@cases(entrypoint=("v0", "v1", "sft"))
def cpu_host(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """On a host without an accelerator, an entrypoint takes the CPU, or refuses.

    A driver that does not load looks like this, and the error should not come minutes later from Ray.
    """
    control = Place(entrypoint=entrypoint, model=files.checkpoint("llama"), host="cuda")
    reply = backend.attempt(replace(control, host="cpu"), control=control, cause="device|accelerator|cuda|gpu")
    if not reply.refusal:
        expect("device", reply.answer["device"], "cpu")


# The visible devices, the id that Ray assigns, and its index for torch.
LISTS = {
    "from-zero": ("0,1,2,3", "1", 1),
    "upper-half": ("4,5,6,7", "5", 1),
    "narrowed": ("5", "5", 0),
    "unordered": ("0,2,1,3", "2", 1),
    "too-long": ("0,1,2,3,4,5,6,7,8,9", "7", 7),
}


@rule("device.visible-list", source=RAY_RESOURCES)
@cases(host=RESOURCES, visible=("from-zero", "upper-half", "narrowed", "too-long"))
@cases(host=["cuda"], visible=["unordered"])
def visible_list(backend: Backend, host: str, visible: str) -> None:
    """A worker uses the device that Ray gave it, whatever the list of visible ones starts with, and in any order.

    Ray hands out physical ids, and torch counts the visible devices from 0. The host is simulated.
    """
    listed, assigned, index = LISTS[visible]
    chosen = backend.call(DeviceIndex(host=host, visible=listed, assigned=assigned, narrowed=visible == "narrowed"))
    expect("index of the device", chosen, index)


@rule("device.absent-id", source="CUDA and CANN drop an id that does not exist from the visible ones, without a word")
@cases(host=RESOURCES)
def absent_id(backend: Backend, host: str) -> None:
    """A worker that is given an id which the host does not have takes no other device in its place.

    Two ranks on one device run out of memory, or hang in their first collective. The host is simulated, and has eight.
    """
    control = DeviceIndex(host=host, visible=LISTS["too-long"][0], assigned="7", narrowed=False)
    reply = backend.attempt(replace(control, assigned="8"), control=control, cause="device|visible")
    if not reply.refusal:  # torch refuses an index past its count.
        wanted = "a refusal, or the index 8"
        require(reply.answer >= 8, "it takes another worker's device", expected=wanted, observed=reply.answer)


@rule("device.unordered-npus", level="should", source="CANN finds no device in a visible list that is not ascending")
@cases(entrypoint=("v0", "v1", "sft"))
def unordered_npus(backend: Backend, files: Workspace, entrypoint: str) -> None:
    """With `ASCEND_RT_VISIBLE_DEVICES=1,0`, an entrypoint still takes the NPU, or refuses and names that list.

    Otherwise it trains on the CPU, or waits for GPUs, and nothing points at the order. The host is simulated.
    """
    control = Place(entrypoint=entrypoint, model=files.checkpoint("llama"), host="npu")
    reply = backend.attempt(replace(control, visible="1,0"), control=control, cause="visible|ascending")
    if not reply.refusal:
        expect("device", reply.answer["device"], "npu")


def on_accelerator(scope: Scope) -> list[str]:
    """On a CPU there is nowhere else for a result to be."""
    return (
        []
        if scope.options.device == "cpu"
        else [*ESTIMATORS(scope), *(f"{name}-loss" for name in POLICY_LOSSES), "engine"]
    )


@rule("device.results-stay", source="A result on the host costs a synchronisation, or stops the next operation")
@cases(result=on_accelerator)
def results_stay(backend: Backend, oracle: Oracle, files: Workspace, result: str) -> None:
    """Given inputs on the device, a stack computes there and leaves its results there.

    A port that falls back on the CPU gives right numbers, slowly. The other rules check the numbers.
    """
    if result == "engine":
        Experiment(backend, oracle, files, Setup()).observe()
    elif result.endswith("-loss"):
        loss_rules.measure(backend, result.removesuffix("-loss"), loss_rules.RAGGED)
    else:
        estimate(backend, result, INPUTS["ordinary"], {})
    places = sorted({place.partition(":")[0] for place in current_evidence().devices})
    require(
        places == [backend.options.device],
        "the results lie elsewhere",
        expected=[backend.options.device],
        observed=places,
    )
