"""Several ranks on Ray. Every command that starts Ray runs where only loopback exists, or not at all."""

import importlib.util
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rlref import cluster
from rlref.config.schema import TrainerConfig
from rlref.errors import UsageError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the `ray` extra")

BRING_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))"
SHORT = [
    "data.train_max_samples=12",
    "data.train_batch_size=3",
    "actor_rollout_ref.actor.ppo_mini_batch_size=3",
    "data.max_response_length=3",
    "data.val_max_samples=5",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=5",
    "algorithm.adv_estimator=gae",
    "algorithm.use_kl_in_reward=true",
    "trainer.total_training_steps=2",
    "trainer.resume_mode=auto",
]

# Two nodes of one CPU each. It trains across them, and then asks for more than they have.
TWO_NODES = """
import os, subprocess, sys
from rlref.cluster import private_ray_environment

with private_ray_environment():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**27}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        nodes.add_node(**node)
        os.environ["RAY_ADDRESS"] = nodes.address
        for count in (2, 3):
            subprocess.run([sys.executable, "-m", "rlref.main_ppo", *sys.argv[1:], f"trainer.nnodes={count}"])
    finally:
        nodes.shutdown()
"""


def on_loopback(*arguments):
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], check=False).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*isolate, "sh", "-c", '"$1" -c "$0" && exec "$@"', BRING_UP, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500, check=False)


def expect_same_run(run, name, *words):
    for (_, one), (_, two) in zip(run.run("one", *SHORT, *words), run.metrics(name), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-4)
    one, two = run.weights("one", 2), run.weights(name, 2)
    # AdamW turns the rounding of a gradient near zero into a whole step, so that a few weights may differ.
    far = sum((one[key] - two[key]).abs().gt(1e-5).sum() for key in one)
    assert far < 0.01 * sum(map(torch.numel, one.values()))


def test_two_ranks_give_one_ranks_run_and_their_checkpoint_resumes_on_one(toy):
    run = toy("image", "qwen3_5_moe")
    done = on_loopback("-m", "rlref.main_ppo", *run.words("two", *SHORT, "trainer.n_gpus_per_node=2"))
    assert done.returncode == 0, done.stderr
    expect_same_run(run, "two")
    assert run.run("two", *SHORT, "trainer.total_training_steps=3")[-1][0] == 3


@pytest.mark.slow
def test_two_ranks_give_one_ranks_run_with_lora_and_rejection(toy):
    run = toy()
    words = ["actor_rollout_ref.model.lora_rank=4", "algorithm.filter_groups.enable=true", "data.train_max_samples=64"]
    words += [f"algorithm.rollout_correction.{word}" for word in ("rollout_rs=token_k2", "rollout_rs_threshold=0.1")]
    words += ["algorithm.use_kl_in_reward=false", "actor_rollout_ref.actor.use_kl_loss=true"]
    done = on_loopback("-m", "rlref.main_ppo", *run.words("two", *SHORT, *words, "trainer.n_gpus_per_node=2"))
    assert done.returncode == 0, done.stderr
    expect_same_run(run, "two", *words)


@pytest.mark.slow
def test_two_nodes_give_one_ranks_run_and_a_third_is_refused(toy):
    run = toy()
    done = on_loopback("-c", TWO_NODES, *run.words("nodes", *SHORT))
    assert "error: trainer.nnodes: the run needs 3 nodes with 1 CPU each" in done.stderr
    expect_same_run(run, "nodes")


@pytest.mark.slow
def test_a_lost_worker_ends_the_run(toy, tmp_path):
    dies = "import os, torch\ndef compute_score(**_):\n    return torch.distributed.get_rank() and os._exit(1)\n"
    (file := tmp_path / "dies.py").write_text(dies)
    words = toy().words("run", *SHORT, "trainer.n_gpus_per_node=2", f"reward.custom_reward_function.path={file}")
    done = on_loopback("-m", "rlref.main_ppo", *words)
    assert done.returncode == 1
    assert "error: worker 1 was lost" in done.stderr


@pytest.mark.slow
def test_a_rank_knows_a_users_estimator_and_a_collective_ends_at_nccl_timeout(toy, tmp_path, monkeypatch):
    (tmp_path / "my_idea.py").write_text(
        "import time, torch\nfrom rlref.algorithms import register_adv_est\n"
        "@register_adv_est('mine')\ndef mine(token_level_rewards):\n"
        "    time.sleep(400 * torch.distributed.get_rank())\n    return token_level_rewards, token_level_rewards\n"
    )
    monkeypatch.chdir(tmp_path)
    own = ["actor_rollout_ref.model.external_lib=my_idea", "algorithm.adv_estimator=mine"]
    words = toy().words("run", *SHORT, *own, "trainer.n_gpus_per_node=2", "actor_rollout_ref.nccl_timeout=20")
    done = on_loopback("-m", "rlref.main_ppo", *words)
    assert (done.returncode, "20000ms" in done.stderr) == (1, True), done.stderr


def test_without_a_count_each_node_gives_all_its_devices(monkeypatch):
    nodes = [{"Alive": True, "Resources": resources} for resources in ({"CPU": 4}, {"GPU": 8}, {"GPU": 8})]
    ray = mock.Mock(nodes=lambda: nodes, cluster_resources=lambda: {"GPU": 16})
    ray.util.placement_group.side_effect = InterruptedError
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(cluster, "_import_ray", lambda: ray)
    modules = dict.fromkeys(("ray", "ray.util", "ray.util.scheduling_strategies"), ray)
    with mock.patch.dict(sys.modules, modules), pytest.raises(InterruptedError):
        cluster.launch("any:function", mock.Mock(), TrainerConfig(nnodes=2))
    assert ray.util.placement_group.call_args.args[0] == [{"GPU": 8}] * 2


def test_a_cluster_of_another_release_is_named_without_a_traceback(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    ray = mock.Mock(**{"init.side_effect": RuntimeError("Version mismatch: The cluster was started with Ray: 2.41.0")})
    monkeypatch.setattr(cluster, "_import_ray", lambda: ray)
    with pytest.raises(UsageError, match=r"Install its release of Ray.*2\.41\.0"):
        cluster.launch("any:function", None, TrainerConfig(n_gpus_per_node=2))


def test_ray_does_not_ask_for_cloud_metadata_or_leave_loopback():
    with cluster.private_ray_environment():
        from ray._private import ray_constants

        private = "ray._common" if importlib.util.find_spec("ray._private.usage") is None else "ray._private"
        usage_lib = importlib.import_module(f"{private}.usage.usage_lib")
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert not usage_lib.usage_stats_enabled()
        assert not usage_lib._usage_stats_report_url()
        with mock.patch("requests.Session.request") as request:
            usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))  # noqa: PTH111
        request.assert_not_called()
