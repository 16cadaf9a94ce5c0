"""Prints what the stand-in for TransferQueue, and then the real one under Ray, answer to the same calls."""

import json
import os
from pathlib import Path

from rlconform.standins.queue import in_memory_queue
from rlconform.worker.network import leave_the_network


def answers(queue):
    import torch
    from tensordict import NonTensorStack, TensorDict

    def get(keys, fields=None):
        batch = queue.kv_batch_get(keys, "train", select_fields=fields)
        return {
            name: [getattr(row, "tolist", lambda row=row: row)() for row in batch[name]]
            for name in sorted(batch.keys())
        }

    ids, notes, tags = torch.tensor([[1, 2], [3, 4]]), [{"a": [1]}, {"a": [2]}], [{"step": 1}, {"step": 2}]
    queue.kv_batch_put(["x", "y"], "train", TensorDict({"ids": ids, "notes": NonTensorStack(*notes)}, 2), tags)
    ids += 10
    notes[0]["a"].append(0)
    tags[0]["step"] = 0
    seen = [get(["y", "x"]), get("x", "ids"), get(["x"], ["ids", "absent"])]
    fetched = queue.kv_batch_get(["x", "y"], "train")
    fetched["ids"][0].add_(10)
    fetched["notes"][0]["a"].append(0)
    queue.kv_put("x", "train", {"score": torch.tensor([0.5])}, {"done": True})
    seen += [get(["x", "y"]), get(["x"]), queue.kv_list("train")]
    queue.kv_clear("x", "train")
    return [*seen, queue.kv_list("train")]


if __name__ == "__main__":
    assert leave_the_network(), "Ray would query cloud metadata addresses"
    Path("ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(Path.cwd()), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    import transfer_queue

    with in_memory_queue():
        ours = answers(transfer_queue)
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False)
    transfer_queue.init()
    print(json.dumps([ours, answers(transfer_queue)]))
    ray.shutdown()
