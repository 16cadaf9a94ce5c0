"""The faults that tests/adapters/real_job.py plants, with the keys that each takes, and what an audit has to say."""

LORA = ["actor_rollout_ref.model.lora_rank=8"]
IN_REAL_RUNS = {
    "skipped sync": ("skipped_sync", [], "sampler", "The sampler has the weights of an earlier step"),
    "lost adapter": ("skipped_sync", LORA, "sampler", "The sampler lacks the LoRA adapter"),
    "cold trainer": ("trainer_without_temperature", [], "trainer", "The actor ignores the sampling temperature"),
    "cold sampler": ("sampler_without_temperature", [], "sampler", "The sampler ignores the sampling temperature"),
    "off by one": ("off_by_one", [], "trainer", "The actor's log-probabilities are off by one position"),
    "tool output": ("tool_output", [], "trainer", "The actor trains on tool output"),
    "groups": ("groups_by_position", [], "trainer", "The advantage estimate forms its groups by position"),
}
