from broken.fault import Fault

ADVANTAGES, GROUPS, MASKED = "algorithms/advantages.py", "algorithms/groups.py", "algorithms/masked.py"
POLICY, AGGREGATION, KL, LOSSES = (f"algorithms/{name}.py" for name in ("policy_losses", "aggregation", "kl", "losses"))
IDS = "        first_rows: dict[Hashable, int] = {}\n"
TIMES_THE_MASK = (MASKED, "torch.where(mask.bool(), widened(values), 0.0)", "widened(values) * mask")
OWN_COUNT = (POLICY, "agg_loss(-gain, mask, mode, **config.global_batch_info)", "agg_loss(-gain, mask, mode)")

FAULTS = [
    Fault("advantage.formula", "a biased deviation", GROUPS, "/ (self.size - 1)", "/ self.size", cases="grpo"),
    Fault(
        "advantage.formula", "a rounded mean", GROUPS, "scores - scores[self.first_row]", "scores", cases="grpo.*equal"
    ),
    Fault(
        "advantage.formula",
        "sums in bf16",
        MASKED,
        "torch.promote_types(values.dtype, torch.float32)",
        "values.dtype",
        GROUPS,
        "scores - scores[self.first_row]",
        "scores",
        cases="bf16",
    ),
    Fault(
        "advantage.conventions",
        "a group of one gets nothing",
        GROUPS,
        "torch.where(self.alone, scores,",
        "torch.where(self.alone, 0,",
    ),
    Fault(
        "advantage.equivalent",
        "the vectorised name is another estimator",
        *(ADVANTAGES, '("rloo", "rloo_vectorized")', '("rloo")'),
        *(ADVANTAGES, '@register_adv_est("opo")', '@register_adv_est("opo", "rloo_vectorized")'),
    ),
    Fault(
        "advantage.dispatch",
        "an option is lost",
        ADVANTAGES,
        "{**vars(config), **config.custom,",
        '{"gamma": 1, "lam": 1, **config.custom,',
    ),
    Fault("advantage.kl-in-reward", "the KL is a bonus", KL, "scores - beta * kl", "scores + beta * kl"),
    Fault("advantage.bad-input", "a NaN passes", MASKED, "if not (finite := per_row.isfinite()).all():", "if False:"),
    Fault("advantage.direction", "the sign is flipped", ADVANTAGES, "on_tokens(n / ", "on_tokens(-n / ", cases="rloo"),
    Fault(
        "advantage.row-order",
        "only adjacent rows form a group",
        GROUPS,
        IDS,
        IDS + "        ids = [sum(a != b for a, b in zip(ids[:row], ids[1:])) for row in range(len(ids))]\n",
    ),
    Fault(
        "advantage.group-ids", "ids are parsed", GROUPS, IDS, IDS + '        ids = [str(i).lstrip("0-") for i in ids]\n'
    ),
    Fault("advantage.keywords", "an argument is ignored", ADVANTAGES, "* centred / f_norm", "* centred"),
    Fault("advantage.id-containers", "tensors are keys", GROUPS, "i.item() if isinstance(i, Tensor) else i", "i"),
    Fault(
        "advantage.tiny-spread",
        "ε is subtracted",
        ADVANTAGES,
        "(outcomes.scores) + epsilon",
        "(outcomes.scores) - epsilon",
    ),
    Fault(
        "advantage.masked-zero",
        "padding has a baseline",
        ADVANTAGES,
        "live(returns - reward_baselines[:, None], response_mask)",
        "returns - reward_baselines[:, None]",
    ),
    Fault(
        "advantage.declared",
        "another ε",
        ADVANTAGES,
        "(outcomes.scores) + epsilon",
        "(outcomes.scores) + epsilon / 100",
    ),
    Fault("advantage.precision", "a rounded mean", GROUPS, "scores - scores[self.first_row]", "scores"),
    Fault("loss.per-response", "the mode decides", POLICY, '"sapo", per_response=True', '"sapo"'),
    Fault("loss.masked-gradient", "only the result is masked", POLICY, "log_prob = live(log_prob, mask)", "pass"),
    Fault("loss.value-masked-gradient", "only the result is masked", LOSSES, "live(tensor, response_mask)", "tensor"),
    Fault("advantage.other-groups", "one group for all", GROUPS, IDS, IDS + "        ids = [0] * len(ids)\n"),
    Fault(
        "advantage.reward-shift",
        "the baseline is too small",
        GROUPS,
        "differences - mean)",
        "scores - 0.9 * (mean + scores[self.first_row]))",
    ),
    Fault(
        "advantage.masked",
        "times the mask",
        *TIMES_THE_MASK,
        ADVANTAGES,
        "    check_finite(name, values.sum(-1))\n",
        "",
    ),
    Fault(
        "advantage.observations",
        "an observation takes steps of the discount",
        MASKED,
        "torch.ones_like(sums[:1])",
        "torch.full_like(sums[:1], factor)",
    ),
    Fault(
        "advantage.finite",
        "no tokens, and a mean over them",
        GROUPS,
        "self.sum(weights).clamp(min=1)",
        "self.sum(weights)",
        cases="opo",
    ),
    Fault(
        "advantage.mask-dtype",
        "a boolean is subtracted",
        ADVANTAGES,
        "lengths = response_mask.bool()",
        "lengths = (1 - (1 - response_mask))",
        cases="opo",
        raises=True,
    ),
    Fault(
        "advantage.inputs-kept",
        "the mask is the buffer",
        ADVANTAGES,
        "torch.empty_like(rewards)",
        "response_mask.to(rewards.dtype)",
    ),
    Fault("loss.formula", "the bounds are crossed", POLICY, "low, high = config.clip", "high, low = config.clip"),
    Fault(
        "loss.formula",
        "CISPO's weight has a gradient",
        POLICY,
        "_ratio(tokens.log_ratio).detach()",
        "_ratio(tokens.log_ratio)",
        cases="cispo",
    ),
    Fault(
        "loss.mode",
        "the mode is ignored",
        POLICY,
        "if per_response else loss_agg_mode",
        'if per_response else "token-mean"',
    ),
    Fault("loss.masked", "times the mask", *TIMES_THE_MASK),
    Fault(
        "loss.duplicate", "a sum over responses", AGGREGATION, 'if loss_agg_mode.startswith("seq-mean"):', "if False:"
    ),
    Fault("loss.split", "a mean over the micro-batch", *OWN_COUNT),
    Fault("loss.weights", "they are dropped", POLICY, "            if weights is not None:", "            if False:"),
    Fault("loss.on-policy", "the sign is crossed", POLICY, "agg_loss(-gain,", "agg_loss(gain,"),
    Fault("loss.extreme-ratio", "the ratio is unbounded", POLICY, "MAX_LOG_RATIO = 20.0", "MAX_LOG_RATIO = 200.0"),
    Fault(
        "loss.diagnostics",
        "the unclipped share is reported",
        POLICY,
        '"pg_clipfrac": bounded < free',
        '"pg_clipfrac": bounded >= free',
    ),
    Fault("loss.aggregation", "ranks are forgotten", AGGREGATION, "per_row.sum() * dp_size", "per_row.sum()"),
    Fault("loss.aggregation-edges", "zero over zero", AGGREGATION, "here.sum().clamp(min=1)", "here.sum()"),
    Fault("loss.kl", "k3 is reversed", KL, "(-log_ratio).clamp(max=20)", "log_ratio.clamp(max=20)"),
    Fault("loss.kl-controller", "the error is not clipped", KL, ", -0.2), 0.2)", ", -9), 9)"),
    Fault(
        "loss.value", "the smaller error counts", LOSSES, "torch.maximum(free, bounded)", "torch.minimum(free, bounded)"
    ),
    Fault(
        "loss.logits",
        "the entropy's gradient is cut",
        LOSSES,
        "-(log_p.exp() * log_p)",
        "-(log_p.exp().detach() * log_p)",
    ),
    Fault(
        "loss.importance-weights",
        "they have a gradient",
        "algorithms/correction.py",
        "log_ratio = live(old_log_prob.detach(), response_mask)",
        "log_ratio = live(old_log_prob, response_mask)",
    ),
]
