"""Faults in what the reference does not have. tests/stacks/test_verl.py plants them in verl 0.9.1."""

from broken.fault import Fault

CLIENT, VLLM = "workers/rollout/llm_server.py", "workers/rollout/vllm_rollout/vllm_async_server.py"

IN_VERL = [
    Fault(
        "rollout.interrupted", "the oldest weights are forgotten", CLIENT, "if min_global_steps is None:", "if True:"
    ),
    Fault("rollout.resumed-budget", "a resume has the whole budget", CLIENT, " - len(final_output.token_ids)", ""),
    Fault(
        "rollout.routing",
        "it ignores the prompt's padding",
        "experimental/agent_loop/agent_loop.py",
        "[1] - len(output.prompt_ids)",
        "[1] * 0",
    ),
    Fault(
        "rollout.asynchronous",
        "log-probabilities are reversed",
        CLIENT,
        "extend(output.log_probs)",
        "extend(output.log_probs[::-1])",
    ),
    Fault(
        "reward.beside-a-model",
        "a batch's scores are reversed",
        "experimental/reward_loop/reward_loop.py",
        "assemble_rm_scores(data, scores)",
        "assemble_rm_scores(data, scores[::-1])",
    ),
    Fault(
        "rollout.agent-loop",
        "a loop's own score is replaced",
        "experimental/agent_loop/agent_loop.py",
        "if final_output.reward_score is None and enable_async_reward:",
        "if enable_async_reward:",
    ),
    Fault(
        "run.bad-step",
        "the optimizer always steps",
        "workers/engine/fsdp/transformer_impl.py",
        "if not torch.isfinite(grad_norm):",
        "if False:",
    ),
    Fault("sync.engine-arguments", "a key is left out", VLLM, '"max_num_seqs": self', '"max_seqs": self'),
    Fault("sync.engine-seeds", "all replicas have one", VLLM, '"seed": self.replica_rank + ', '"seed": '),
    Fault("sync.engine-lora", "the rank is not passed", VLLM, "get_vllm_max_lora_rank(lora_rank)", "8"),
    Fault(
        "sync.engine-request", "the context is not counted", VLLM, "max_model_len - len(prompt_ids)", "max_model_len"
    ),
    Fault(
        "update.distillation",
        "its coefficient is ignored",
        "trainer/distillation/losses.py",
        "distill_loss * distillation_loss_coef",
        "distill_loss",
    ),
]
