"""Faults in verl's code for the real engines and for an NPU. tests/stacks/test_engines_in_depth.py plants them."""

from broken.fault import Fault

SERVER, HANDLE, EXTENSION = (
    f"workers/rollout/vllm_rollout/{n}.py" for n in ("vllm_async_server", "vllm_rollout", "utils")
)
ENGINE, SAVER = "workers/engine/megatron/transformer_impl.py", "utils/checkpoint/megatron_checkpoint_manager.py"
WORKERS = "workers/engine_workers.py"


def planted(what, *edits, cases, raises=False):
    return [Fault(case.partition("/")[0], what, *edits, cases=case, raises=raises) for case in cases.split()]


# Each of these also shows on the scripted engine, in the case that comes second.
ON_BOTH = [
    *planted(
        "the prefix cache is kept",
        *(HANDLE, "await self.server_handle.clear_kv_cache.remote()", "pass"),
        cases="vllm.sync/v0/awake sync.weights/v0/colocated/awake",
    ),
    *planted(
        "weights are sent to an engine that sleeps",
        *(WORKERS, 'await self.rollout.resume(tags=["weights"])', "pass"),
        cases="vllm.sync/v0/dense sync.weights/v0/colocated/dense",
        raises=True,
    ),
    *planted(
        "the norms are sent only once, and are lost in sleep",
        HANDLE,
        "await sender.async_send_weights(weights)",
        'await sender.async_send_weights(each for each in weights if not global_steps or "norm" not in each[0])',
        cases="vllm.sync/v0/tied sync.weights/v0/colocated/tied",
    ),
]
ON_ENGINES = [
    *ON_BOTH,
    *planted(
        "the weights are sent before the checkpoint is read",
        "trainer/ppo/ray_trainer.py",
        "self._load_checkpoint()\n        self.checkpoint_manager.update_weights(self.global_steps)",
        "self.checkpoint_manager.update_weights(self.global_steps)\n        self._load_checkpoint()",
        cases="vllm.occasions/v0/resume",
    ),
    *planted(
        "each request is changed on its way",
        *(SERVER, 'self.config.get("ignore_eos", False))', "True); sampling_params['top_p'] = 1.0"),
        *(SERVER, '["image"] = image_data', '["image"] = [image.rotate(180) for image in image_data]'),
        cases="vllm.sampling/v0/top-p vllm.stops/v0 vllm.images/v0/qwen2_5_vl",
    ),
    *planted(
        "each answer is changed on its way",
        *(SERVER, 'if finish_reason == "abort":', "if False:"),
        *(SERVER, "self.config.enable_prefix_caching", "False"),
        *(EXTENSION, "output.prompt_logprobs[1:]", "output.prompt_logprobs[:0:-1]"),
        cases="vllm.server/abort-all vllm.prefix-cache vllm.teacher/likeliest",
    ),
    *planted(
        "Megatron's mean over the micro-batches is not undone, and its values change their sign",
        *(ENGINE, 'loss * data["num_micro_batch"]', "loss"),
        *(ENGINE, 'return {"values": output}', 'return {"values": -output}'),
        cases="megatron.actor/dense/padded megatron.batching/dense/v0/token-mean/singles megatron.bf16/dense "
        "megatron.critic/dense/packed megatron.sft/dense/packed",
    ),
    *planted(
        "the norms are doubled as they leave",
        *(
            ENGINE,
            "return per_tensor_param, peft_config",
            "return ((n, t + t * ('norm' in n)) for n, t in per_tensor_param), None",
        ),
        cases="megatron.sync/dense/none megatron.with-vllm/dense/none",
    ),
    *planted(
        "no weights are exported",
        *(SAVER, "self.bridge.save_hf_weights(", "(lambda *_, **__: None)("),
        cases="megatron.export/saver/dense/none",
    ),
    *planted(
        "the optimizer's state is not restored, and its schedule runs twice as fast",
        *(SAVER, "self.optimizer.load_state_dict(", "(lambda *_: None)("),
        *(ENGINE, "self.lr_scheduler.step(1)", "self.lr_scheduler.step(2)"),
        cases="megatron.resume/actor/dense/as-usual megatron.plain-loop/usual-betas",
    ),
    *planted(
        "the gradient is not scaled by the ranks of a sequence, and Qwen3.5's norm lacks its 1",
        *("utils/ulysses.py", "grad_output * ctx.sp_world_size", "grad_output"),
        *("models/transformers/npu_patch.py", "1.0 + self.weight.float()", "self.weight.float()"),
        cases="update.sequence-parallel/actor/llama/token-mean/2 device.npu-code/qwen3_5",
    ),
]
