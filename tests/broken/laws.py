"""For the laws, and for each explanation."""

from broken.fault import Fault
from broken.jobs import EXPORT, FIRST_WEIGHTS, PPO, REPORTING, SAMPLER, STALE_SAMPLER
from broken.training import ENGINE, LAYOUT, NO_TEMPERATURE

MASKED = "The actor trains on tool output, or on other tokens that should be masked"
ALL_TRAINED = (
    "training/batch.py",
    "        super().__init__(response_mask=",
    "        for sample in samples:\n"
    "            sample.mask = [1] * len(sample.mask)\n"
    "        super().__init__(response_mask=",
)


def _advantages(expression):
    line = "    correction = config.rollout_correction\n"
    return PPO, line, f'    batch["advantages"] = {expression}\n{line}'


FAULTS = [
    Fault("law.prompt-text", "a letter is lost", PPO, "= e.prompt_ids,", "= [t for t in e.prompt_ids if t != 63],"),
    Fault("law.mask", "the first token is masked", PPO, "e.mask, e.features", "[0, *e.mask[1:]], e.features"),
    Fault("law.sampled-log-probs", "they are reversed", PPO, "[trial.log_probs for", "[trial.log_probs[::-1] for"),
    Fault("law.old-policy", "no temperature", *NO_TEMPERATURE, explained="The actor ignores the sampling temperature"),
    Fault(
        "law.old-policy",
        "each token gets its neighbour's",
        ENGINE,
        "masked_scatter(mask, values)",
        "masked_scatter(mask, values.roll(1))",
        explained="The actor's log-probabilities are off by one position",
    ),
    Fault(
        "update.log-probs",
        "the logits are one place late",
        LAYOUT,
        "len(stream) + index - 1 if index else start - 1",
        "len(stream) + index",
        explained="The actor's log-probabilities are off by one position",
    ),
    Fault(
        "law.reference-policy",
        "it is the actor",
        PPO,
        "self.worker.compute_ref_log_prob(batch)",
        'self.worker.actor.infer(batch)["log_probs"]',
    ),
    Fault("law.sampler-weights", "it keeps its first weights", *FIRST_WEIGHTS, explained=STALE_SAMPLER),
    Fault(
        "law.sampler-log-probs",
        "they are taken before the temperature",
        SAMPLER,
        "        cumulative = weights.cumsum(-1)\n",
        "        cumulative, log_probs = weights.cumsum(-1), (logits * config.temperature).log_softmax(-1)\n",
        explained="The sampler ignores the sampling temperature",
    ),
    Fault(
        "law.export",
        "a tensor is left out",
        EXPORT,
        "state_dict=weights)",
        "state_dict=dict(list(model.state_dict().items())[1:]))",
    ),
    Fault("law.scores", "the score is a token early", PPO, "if place == last else", "if place == last - 1 else"),
    Fault(
        "law.advantages",
        "prompts are taken to alternate",
        PPO,
        "[row // n for row",
        "[row % len(indices) for row",
        explained="The advantage estimate forms its groups by position, and not by prompt",
    ),
    Fault(
        "law.advantages",
        "the worse sample is reinforced",
        *_advantages('-batch["advantages"]'),
        explained="The advantage estimate has the wrong sign",
    ),
    Fault(
        "law.advantages",
        "they lie a row too far down",
        *_advantages('batch["advantages"][:, :1].roll(1, 0) * batch["response_mask"]'),
        explained="The advantage estimate gives its values to the wrong rows",
    ),
    Fault("law.better-is-reinforced", "the worse one is", *_advantages('-batch["advantages"].tanh()')),
    Fault(
        "law.better-is-reinforced",
        "none is",
        *_advantages('0 * batch["advantages"]'),
        explained="The advantage estimate is 0 for every sample",
    ),
    Fault(
        "law.scores",
        "they are lost",
        PPO,
        '            batch["step"] = step\n',
        '            batch["step"], batch["token_level_scores"] = step, 0 * batch["token_level_scores"]\n',
        explained="The reward in the batch is 0 for every sample",
    ),
    Fault(
        "law.gradient",
        "the loss is tripled",
        ENGINE,
        "(loss / self.excess).backward()",
        "(3 * loss).backward()",
        explained="The actor's gradient is off by a constant factor",
    ),
    Fault("law.moves", "the optimizer never steps", ENGINE, "self.optimizer.step()", "pass"),
    Fault("law.moves", "the rate is 0", ENGINE, "factor = step / warm_up if", "factor = 0 * step if True else 0 if"),
    Fault("law.metrics", "padding is counted", REPORTING, "batch[key][mask].tolist()", "batch[key].flatten().tolist()"),
    Fault("update.masked-tail", "the mask is ignored", *ALL_TRAINED, own=("loss",)),
    Fault("update.policy-term", "the mask is ignored", *ALL_TRAINED, explained=MASKED),
    # The rule's own checks pass, and a law catches its job.
    Fault("rollout.tool-rewards", "the mask is ignored", *ALL_TRAINED, explained=MASKED),
]
