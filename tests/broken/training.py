from broken.fault import Fault

ENGINE, LOOP, PPO, LAYOUT = (f"training/{name}.py" for name in ("engine", "loop", "ppo", "layout"))
CHECKPOINT = "training/checkpoint.py"
DEVICE = "device.py"
GROUPS = "algorithms/groups.py"
RECIPE = "../recipes/rloo/run_qwen2-7b.sh"
OWN_SIZES = (ENGINE, "batch.select(part), sizes)", "batch.select(part), {})")
NO_TEMPERATURE = ("training/model.py", "logits.float() / temperature", "logits.float() / 1")
MEANS = "{} averages each micro-batch alone".format

FAULTS = [
    Fault(
        "update.log-probs", "no temperature", *NO_TEMPERATURE, explained="The actor ignores the sampling temperature"
    ),
    Fault("update.actor", "no temperature", *NO_TEMPERATURE, explained="The actor ignores the sampling temperature"),
    Fault(
        "update.log-probs",
        "responses see each other",
        LAYOUT,
        "visible.tril()",
        "(visible | True).tril()",
        cases="packed",
    ),
    Fault(
        "update.log-probs",
        "an image gets the positions of text",
        LAYOUT,
        '"position_ids": positions, ',
        "",
        cases="image",
    ),
    Fault("update.step", "the optimizer never steps", ENGINE, "self.optimizer.step()", "pass"),
    Fault("update.actor", "a mean of means", *OWN_SIZES, explained=MEANS("The actor")),
    Fault("update.policy-term", "a mean of means", *OWN_SIZES, explained=MEANS("The actor")),
    Fault("update.split", "a mean of means", *OWN_SIZES),
    Fault(
        "update.terms",
        "the bonus is always a mean over tokens",
        "algorithms/losses.py",
        'agg_loss(output["entropy"], mask, mode,',
        'agg_loss(output["entropy"], mask, "token-mean",',
        cases="entropy/.*/whole",
    ),
    Fault(
        "run.old-policy",
        "the sampler's log-probabilities stand in for the old policy's",
        "training/ppo.py",
        'scored["log_probs"]',
        'batch["rollout_log_probs"]',
    ),
    Fault(
        "update.critic",
        "values are one place late",
        LAYOUT,
        "len(stream) + index - 1 if index else start - 1",
        "len(stream) + index",
    ),
    Fault("update.sft", "a mean of means", *OWN_SIZES, explained=MEANS("The SFT trainer")),
    Fault(
        "update.token-budget",
        "a sample too many",
        "training/batch.py",
        "self.token_budget // longest",
        "self.token_budget // longest + 3",
    ),
    Fault(
        "update.bf16",
        "the gradient is 10% too large",
        ENGINE,
        "            (loss / self.excess).backward()",
        "            (loss * (1.1 if self.dtype == torch.bfloat16 else 1)).backward()",
        explained="The actor's gradient is off by a constant factor",
    ),
    Fault(
        "update.ranks",
        "gradients are averaged twice",
        ENGINE,
        '"dp_size": self.ranks.size',
        '"dp_size": 1',
        explained="The actor's gradient is off by a constant factor",
    ),
    Fault(
        "run.plain-loop",
        "the warm-up is a step early",
        ENGINE,
        "factor = step / warm_up if",
        "factor = (step + 1) / warm_up if",
    ),
    Fault(
        "run.v0-equals-v1",
        "v1 has another discount",
        "main_ppo.py",
        "    def init(self) -> None:\n",
        "    def init(self) -> None:\n        self.settings.algorithm.gamma = 1.0\n",
    ),
    Fault(
        "run.resume", "the moments are not saved", ENGINE, "for key, value in moments.items()", "for key, value in ()"
    ),
    Fault(
        "run.resume",
        "the KL's coefficient is not restored",
        LOOP,
        'key != "data" and key in stored',
        "False",
        cases="adaptive",
    ),
    Fault(
        "run.failed-save",
        "the old checkpoint goes first",
        CHECKPOINT,
        "shutil.rmtree(staged, ignore_errors=True)\n        self.ranks",
        "[shutil.rmtree(old) for old in self.root.glob('global_step_*')]\n        self.ranks",
        raises=True,
    ),
    Fault("run.plain-sft", "the cosine has no floor", ENGINE, "optim.min_lr_ratio or 0.0", "0.0", cases="cosine"),
    Fault(
        "run.mini-batches",
        "the critic takes the actor's sizes",
        PPO,
        '"critic", self.config.critic,',
        '"critic", actor,',
    ),
    Fault(
        "run.sampling", "validation samples as training does", PPO, "self.sampling.val_kwargs, f", "self.sampling, f"
    ),
    Fault(
        "run.one-batch",
        "the first epoch is lost",
        LOOP,
        "self.total = min(",
        "self.total = (self.per_epoch > 1) * min(",
    ),
    Fault("run.schedules", "the last step is not special", LOOP, "if step == self.total:", "if False:"),
    Fault(
        "run.no-validation",
        "a remainder of zero",
        LOOP,
        "every > 0 and step % every == 0",
        "step % every == 0 and every > 0",
        raises=True,
    ),
    Fault(
        "run.critic-warmup",
        "a step too long",
        PPO,
        "step >= self.config.trainer.critic_warmup",
        "step > self.config.trainer.critic_warmup",
    ),
    Fault(
        "recipe.runs",
        "an unset variable on one branch",
        RECIPE,
        "${ASCEND_RT_VISIBLE_DEVICES:-0,1,2,3,4,5,6,7}",
        "$NPUS",
    ),
    Fault("recipe.composes", "a renamed key", RECIPE, "rollout.n=5", "rollout.num=5", raises=True),
    Fault("recipe.device", "the device is not passed on", RECIPE, '    trainer.device="$device_name"\n', ""),
    Fault(
        "recipe.device",
        "more devices than are visible",
        RECIPE,
        "n_gpus_per_node=8 trainer.test",
        "n_gpus_per_node=16 trainer.test",
    ),
    Fault("recipe.arguments-win", "the caller comes first", RECIPE, '"${on_device[@]}" "$@"', '"$@" "${on_device[@]}"'),
    Fault(
        "recipe.idle-keys",
        "the old trust key",
        RECIPE,
        "    data.train_batch_size",
        "    data.trust_remote_code=true\n    data.train_batch_size",
    ),
    Fault(
        "recipe.values",
        "one branch has another rate",
        RECIPE,
        "test_freq=100",
        "test_freq=100 actor_rollout_ref.actor.optim.lr=1e-5",
    ),
    Fault("device.choice", "an NPU is asked for as a GPU", DEVICE, '"hccl", "NPU"', '"hccl", "GPU"'),
    Fault(
        "device.cpu-host",
        "cuda is assumed",
        DEVICE,
        "return next(name for name in PLATFORMS if device_count(name))",
        'return "cuda"',
        "cluster.py",
        'name != "cpu" and per_node >',
        "False and per_node >",
    ),
    Fault(
        "device.visible-list",
        "a physical id is an index",
        DEVICE,
        "if visible else int(physical_id)",
        "if False else int(physical_id)",
    ),
    Fault(
        "device.visible-list",
        "the list is taken to be sorted",
        DEVICE,
        '[entry.strip() for entry in visible.split(",")].index',
        'sorted(visible.split(",")).index',
        cases="unordered",
    ),
    Fault(
        "device.absent-id",
        "an index wraps around",
        DEVICE,
        ".index(physical_id)",
        ".index(physical_id) % device_count(name)",
    ),
    Fault("device.unordered-npus", "it falls back on the CPU", DEVICE, "if ids != sorted(set(ids)):", "if False:"),
    # These pass on a CPU.
    Fault(
        "update.log-probs",
        "reduced-precision convolutions",
        ENGINE,
        "        self.steps = torch.zeros",
        "        torch.backends.cudnn.allow_tf32 = True\n        self.steps = torch.zeros",
        device="sim",
    ),
    Fault(
        "device.kernels",
        "the device's attention reads its mask the other way round",
        "training/layout.py",
        "visible.tril()[:, None]",
        '(visible.tril() if model.device.type == "cpu" else visible.triu())[:, None]',
        device="sim",
    ),
    Fault(
        "device.cross-entropy",
        "the device's kernel does not subtract the largest logit",
        "algorithms/losses.py",
        "    return widened(logits).log_softmax(-1).gather",
        "    if not logits.is_cpu:\n"
        "        return logits.gather(-1, labels[..., None]).squeeze(-1) - logits.exp().sum(-1).log()\n"
        "    return widened(logits).log_softmax(-1).gather",
        device="sim",
    ),
    Fault(
        "device.repeatable",
        "an error that differs from call to call, and stays within the other rules' tolerance",
        ENGINE,
        "            (loss / self.excess).backward()",
        "            drift = torch.__dict__['drift'] = torch.__dict__.get('drift', 0) + 3e-5 * (not loss.is_cpu)\n"
        "            (loss * (1 + drift)).backward()",
        device="sim",
    ),
    Fault(
        "device.results-stay",
        "the result is on the host",
        "algorithms/advantages.py",
        "return spread, spread",
        "return spread.cpu(), spread.cpu()",
        device="sim",
    ),
    Fault(
        "advantage.formula",
        "a tensor is left on the CPU",
        GROUPS,
        "self.sum(torch.ones_like(scores))",
        "self.sum(torch.ones(len(scores)))",
        device="sim",
        raises=True,
    ),
    Fault(
        "update.log-probs",
        "reduced-precision matmul",
        ENGINE,
        "                output = self.scorer(samples, self.temperature, entropy)\n",
        '                torch.set_float32_matmul_precision("high")\n'
        "                output = self.scorer(samples, self.temperature, entropy)\n"
        '                torch.set_float32_matmul_precision("highest")\n',
        device="sim",
    ),
]
