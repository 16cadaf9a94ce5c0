"""Runs a function in this process, or once on each of several devices, as Ray actors that form a process group."""

import importlib
import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from rlref.device import PLATFORMS, Platform, device_count, logical_index, resolve_device
from rlref.errors import ConfigError, UsageError, first_line, show_logs

PLACEMENT_TIMEOUT = 60  # Seconds to wait for resources that the cluster has, but that others are using.

# Without these, a local Ray listens on a routable address and reports usage.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # A head that `ray.init` did not start reports even that reporting is off.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def launch(function: str, config: Any, trainer: Any) -> None:
    """Call `function`, given as `module:name`, with `config` on as many devices as the `trainer` section asks for."""
    on_cluster = bool(os.environ.get("RAY_ADDRESS")) and os.environ["RAY_ADDRESS"] != "local"
    if on_cluster and trainer.nnodes * (trainer.n_gpus_per_node or 1) > 1:
        name, per_node = trainer.device, trainer.n_gpus_per_node  # This machine may have no accelerator itself.
    else:
        name = resolve_device(trainer.device)
        per_node = trainer.n_gpus_per_node or (device_count(name) if name in PLATFORMS else 1)
        if trainer.nnodes > 1:
            raise ConfigError("trainer.nnodes", "several nodes need a running Ray cluster. Name it in RAY_ADDRESS.")
        if name != "cpu" and per_node > device_count(name):
            problem = f"{per_node} is more than the {device_count(name)} visible here."
            raise ConfigError("trainer.n_gpus_per_node", problem)
        if per_node == 1:
            resolve_name(function)(config)
            return
    with _connected() if on_cluster else local_ray(PLATFORMS[name or "cpu"], per_node) as ray:
        name = name or next(name for name, kind in PLATFORMS.items() if kind.ray_resource in ray.cluster_resources())
        config.trainer.device = name
        _run_ranks(ray, name, per_node, trainer.nnodes, function, config)


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ModuleNotFoundError as error:
        problem = "several devices need Ray. Install rlconform's `ray` extra, or set this key to 1."
        raise ConfigError("trainer.n_gpus_per_node", problem) from error


@contextmanager
def private_ray_environment() -> Iterator[None]:
    """Under it, Ray's processes contact nothing but loopback.

    A head node asks cloud metadata addresses which provider it runs on, even with usage statistics off. It does not
    if its home has a cluster config, so it gets a home with an empty one. Ray also writes a token there.
    """
    with tempfile.TemporaryDirectory(prefix="rlref-ray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        kept = {"HF_HOME": cache / "huggingface", "PYTHONUSERBASE": Path.home() / ".local", "RLREF_HOME": Path.home()}
        settings = {name: os.environ.get(name, str(path)) for name, path in kept.items()}
        with mock.patch.dict(os.environ, {**settings, **LOOPBACK_ONLY, "HOME": home}):
            yield


@contextmanager
def local_ray(platform: Platform, devices: int) -> Iterator[Any]:
    with private_ray_environment():
        ray = _import_ray()
        # It reads the setting once, when it is imported.
        if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise UsageError(
                "Ray was imported too early to be kept on loopback. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0."
            )
        wanted = {"num_cpus": devices, **_ray_options(platform, devices)}
        try:
            ray.init(
                "local", include_dashboard=False, object_store_memory=2**27, logging_level=logging.WARNING, **wanted
            )
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _connected() -> Iterator[Any]:
    ray, address = _import_ray(), os.environ["RAY_ADDRESS"]
    try:
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdigit():  # Ray itself would retry for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Ray cluster answers at RAY_ADDRESS={address} ({first_line(error)}).") from error
    except RuntimeError as error:  # Ray's message has both sides' releases of Ray and of Python.
        raise UsageError(
            f"the cluster at {address} refuses this client. Install its release of Ray. {error}"
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _ray_options(platform: Platform, count: int) -> dict[str, Any]:
    named = {"CPU": {"num_cpus": count}, "GPU": {"num_gpus": count}}
    return named.get(platform.ray_resource, {"resources": {platform.ray_resource: count}})


def _run_ranks(ray: Any, name: str, per_node: int | None, nodes: int, function: str, config: Any) -> None:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    resource = PLATFORMS[name].ray_resource
    offered = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    per_node = per_node or (1 if name == "cpu" else min(sorted(offered)[-nodes:]) or 1)
    if sum(count >= per_node for count in offered) < nodes:
        problem = f"the run needs {nodes} nodes with {per_node} {resource} each, and the cluster's have {offered}."
        raise ConfigError("trainer.nnodes" if nodes > 1 else "trainer.n_gpus_per_node", problem)
    group = ray.util.placement_group([{resource: per_node}] * nodes, strategy="STRICT_SPREAD")
    try:
        if not group.wait(PLACEMENT_TIMEOUT):
            raise UsageError(
                f"the cluster's {resource}s were still in use after {PLACEMENT_TIMEOUT} s. Try again later."
            )
        threads = os.environ.get("OMP_NUM_THREADS") or max((os.cpu_count() or 1) // per_node, 1)
        actor = ray.remote(**{"num_cpus": 0, **_ray_options(PLATFORMS[name], 1)})(_Rank)
        places = [PlacementGroupSchedulingStrategy(group, node) for node in range(nodes) for _ in range(per_node)]
        ranks = [
            actor.options(scheduling_strategy=place).remote(str(Path.cwd()), sys.path, int(threads)) for place in places
        ]
        address = ray.get(ranks[0].open_store.remote(len(ranks)))
        running = [
            rank.run.remote(name, index, len(ranks), address, function, config) for index, rank in enumerate(ranks)
        ]
        _wait_for_all(ray, running)
    except ray.exceptions.RayActorError as error:
        raise UsageError(f"a worker did not start: {error}") from error
    finally:
        ray.util.remove_placement_group(group)  # And with it every actor, also one that waits in a collective.


def _wait_for_all(ray: Any, running: list[Any]) -> None:
    waiting = running
    while waiting:
        done, waiting = ray.wait(waiting)
        try:
            ray.get(done)
        except ray.exceptions.RayError as first:
            # When one rank fails, the others' collectives fail too, and may be heard of first.
            time.sleep(2)
            for result in ray.wait(running, num_returns=len(running), timeout=0)[0]:
                try:
                    ray.get(result)
                except ray.exceptions.RayActorError as error:
                    lost = f"worker {running.index(result)} was lost, perhaps for lack of memory"
                    raise UsageError(f"{lost}. The same command resumes from the last checkpoint.") from error
                except ray.exceptions.RayTaskError as error:
                    if isinstance(error.cause, UsageError):
                        raise error.cause from None
            raise first


class _Rank:
    def __init__(self, folder: str, path: list[str], threads: int) -> None:
        import torch

        os.environ["HOME"] = os.environ.get("RLREF_HOME", os.environ.get("HOME", ""))
        with suppress(OSError):  # Another node may lack the driver's folder.
            os.chdir(folder)
        sys.path += [entry for entry in path if entry not in sys.path]
        torch.set_num_threads(threads)
        show_logs()

    def open_store(self, size: int) -> tuple[str, int]:
        """The rendezvous, on this node's Ray address alone. torch would listen on every interface."""
        import ray
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        # Not on libuv, which in torch 2.7 takes no socket.
        self.store = TCPStore(
            host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        return host, port

    def run(self, name: str, rank: int, size: int, address: tuple[str, int], function: str, config: Any) -> None:
        import ray
        import torch
        import torch.distributed as dist

        backend = "gloo"
        if name != "cpu":
            resolve_device(name)
            (physical_id,) = ray.get_runtime_context().get_accelerator_ids()[PLATFORMS[name].ray_resource]
            getattr(torch, name).set_device(logical_index(name, str(physical_id)))
            backend = f"cpu:gloo,{name}:{PLATFORMS[name].collectives}"
        if rank:
            logging.getLogger("rlref").setLevel(logging.ERROR)
        store = dist.TCPStore(*address, size) if rank else self.store
        seconds = config and config.get("actor_rollout_ref", {}).get("nccl_timeout")
        timeout = timedelta(seconds=seconds) if seconds else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        resolve_name(function)(config)
        dist.destroy_process_group()
