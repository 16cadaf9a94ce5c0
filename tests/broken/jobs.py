from broken.fault import Fault

PPO, REWARD, REPORTING, WORKER, SAMPLER, EXPORT = (
    f"training/{name}.py" for name in ("ppo", "reward", "reporting", "worker", "sampler", "export")
)
CALLS, CORRECTION = "tokens/calls.py", "algorithms/correction.py"
FIRST_WEIGHTS = (
    WORKER,
    "            return self.actor.scorer.model\n",
    "            return __import__('copy').deepcopy(self.actor.scorer.model)\n",
)
STALE_SAMPLER = "The sampler has the weights of an earlier step"

# Each of these would waste a whole run, and so the quick tier must catch it.
WORST = [
    Fault("sync.weights", "the sampler keeps its first weights", *FIRST_WEIGHTS, explained=STALE_SAMPLER),
    Fault("rollout.stops", "the sampler knows one stop id", WORKER, "set(stop_ids)", "{293}"),
    Fault(
        "sync.own-sampler",
        "log-probabilities are taken after top-p",
        SAMPLER,
        "        cumulative = weights.cumsum(-1)\n",
        "        cumulative = weights.cumsum(-1)\n        log_probs = (weights / cumulative[:, -1:]).log()\n",
    ),
    Fault(
        "export.policy",
        "the export is the untrained model",
        EXPORT,
        "    model.save_pretrained(folder, state_dict=weights)",
        "    load_model(config).save_pretrained(folder)",
        explained="The export has the weights of an earlier step",
    ),
    Fault(
        "reward.placement",
        "the reward is always 0",
        REWARD,
        "        return scores\n",
        "        return scores | {'score': 0.0}\n",
        explained="The reward in the batch is 0 for every sample",
    ),
    Fault(
        "reward.extras",
        "a reward's extra keys are dropped",
        REWARD,
        "        return scores\n",
        "        return {'score': scores['score']}\n",
    ),
    Fault(
        "rollout.call-arguments",
        "XML arguments all stay text",
        CALLS,
        "_typed(text, _types(declared.get(key, {})))",
        "text",
    ),
    Fault(
        "update.logit-transforms",
        "scoring skips the soft cap",
        "training/model.py",
        "        head = self.model.get_output_embeddings()\n",
        "        head, self.model.config.final_logit_softcapping = self.model.get_output_embeddings(), None\n",
    ),
    Fault(
        "run.resumed-reference",
        "after a resume, the KL is measured against the resumed policy",
        "training/loop.py",
        '        logger.info("Resuming after',
        "        self.worker.ref.scorer.load_state_dict(self.worker.actor.scorer.state_dict())\n"
        '        logger.info("Resuming after',
    ),
]

FAULTS = [
    *WORST,
    Fault("sync.own-sampler", "the sampler keeps its first weights", *FIRST_WEIGHTS, explained=STALE_SAMPLER),
    Fault("sync.occasions", "validation has the first weights", *FIRST_WEIGHTS, explained=STALE_SAMPLER),
    Fault(
        "sync.weights",
        "the adapter is left out",
        *FIRST_WEIGHTS,
        cases="lora",
        explained="The sampler lacks the LoRA adapter",
    ),
    Fault(
        "export.companions",
        "one stop id is kept",
        EXPORT,
        '    folder /= "huggingface"\n',
        '    folder /= "huggingface"\n    model.generation_config.eos_token_id = 293\n',
    ),
    Fault(
        "reward.arguments",
        "the text has the stop token",
        REWARD,
        "skip_special_tokens=True",
        "skip_special_tokens=False",
    ),
    Fault("reward.placement", "the score is a token early", PPO, "if place == last else", "if place == last - 1 else"),
    Fault(
        "reward.isolation",
        "samples share their extras",
        REWARD,
        "copy.deepcopy(arguments | self.options)",
        "{**arguments, 'extra_info': item['extra_info']}",
    ),
    Fault(
        "reward.failure",
        "after a failure, every score is 0",
        REWARD,
        "            frame = inspect.trace()[-1]\n",
        "            self.custom = lambda **_: 0.0\n            return {'score': 0.0}\n",
    ),
    Fault("reward.overlong", "off is on", REWARD, "if self.overlong.enable:", "if self.overlong.len:", cases="/off$"),
    Fault("reward.built-in", "the first box counts", "data/scorers.py", "boxes[-1], re.DOTALL", "boxes[0], re.DOTALL"),
    Fault(
        "reward.group-filter",
        "a group that scores alike stays",
        PPO,
        "for trial in group}) > 1",
        "for trial in group}) > 0",
    ),
    Fault(
        "rollout.function-tools",
        "a mapping is written as Python",
        "tokens/tools.py",
        "json.dumps(item, ensure_ascii=False, default=str)",
        "str(item)",
    ),
    Fault("rollout.aborted", "an empty sample raises", PPO, "if live), default=-1)", "if live))", raises=True),
    Fault(
        "run.retention",
        "one too many is kept",
        "training/checkpoint.py",
        "earlier[: -self.config",
        "earlier[: -1 - self.config",
    ),
    Fault(
        "data.image-form",
        "an image in a mapping is a blank one",
        "data/conversation.py",
        "_sized(_located(found[0], row), source, row)",
        "__import__('PIL.Image').Image.new('RGB', (32, 32)) if 'image' in source else _located(found[0], row)",
    ),
    Fault(
        "data.sft-neighbours",
        "Parquet's nulls stay",
        "data/nulls.py",
        "            if not stays:",
        "            if not stays and key != 'count':",
    ),
    Fault("rollout.calls", "only one call is found", CALLS, "for body in bodies:", "for body in bodies[:1]:"),
    Fault(
        "rollout.broken-call",
        "a broken call raises",
        CALLS,
        "except (ValueError, LookupError, TypeError,",
        "except (TypeError,",
        CALLS,
        '</tool_call>", re.S',
        '(?:</tool_call>|\\Z)", re.S',
        raises=True,
    ),
    Fault("rollout.thought", "a draft is run", CALLS, r"<think>.*?(?:</think>|\Z)|</think>|", ""),
    Fault(
        "rollout.no-evaluation",
        "an argument is evaluated",
        CALLS,
        "    except ValueError:\n        return text\n",
        "    except ValueError:\n        return text if 'string' in types else eval(text)\n",
    ),
    Fault("rollout.log-probs", "they are reversed", PPO, "[trial.log_probs for", "[trial.log_probs[::-1] for"),
    Fault(
        "rollout.tool-arguments", "they are not passed on", "tokens/tools.py", 'options.get("create_kwargs", {})', "{}"
    ),
    Fault(
        "rollout.tool-rewards",
        "a prompt's samples share them",
        "training/rollout.py",
        "[[] for _ in range(count)]",
        "[[]] * count",
    ),
    Fault(
        "rollout.mixed-media",
        "an image gets the positions of text",
        "training/layout.py",
        '"position_ids": positions, ',
        "",
    ),
    Fault(
        "metrics.step", "padding is counted", REPORTING, "batch[key][mask].tolist()", "batch[key].flatten().tolist()"
    ),
    Fault(
        "metrics.at-the-limit",
        "none is counted",
        REPORTING,
        "length == max_response_length",
        "length > max_response_length",
    ),
    Fault("metrics.mismatch", "the KL has the wrong sign", PPO, '{"kl": sampled - old}', '{"kl": old - sampled}'),
    Fault(
        "metrics.split",
        "a mean of means",
        "training/engine.py",
        "share = count / max(sum(tokens), 1)",
        "share = len(part) / len(rows)",
    ),
    Fault(
        "metrics.validation-means",
        "the first sample stands for all",
        REPORTING,
        'f"mean@{n}", values.mean()',
        'f"mean@{n}", values[0]',
    ),
    Fault("metrics.validation-choices", "the rarest answer wins", REPORTING, "support.argmax(1)", "support.argmin(1)"),
    Fault("metrics.dumps", "every line has the first truth", REPORTING, '"gts": trial.truth', '"gts": trials[0].truth'),
    Fault(
        "data.containers",
        "a selection is sorted",
        "training/batch.py",
        "index = torch.tensor(rows)",
        "index = torch.tensor(sorted(rows))",
    ),
    Fault(
        "update.speed-options",
        "a new adapter is not zero",
        "training/lora.py",
        "r=config.lora_rank,",
        "r=config.lora_rank, init_lora_weights=False,",
        cases="lora",
    ),
    Fault(
        "config.effect",
        "a key is read nowhere",
        "training/engine.py",
        '"betas": tuple(optim.betas), ',
        "",
        cases="betas",
    ),
    Fault("config.unread", "a key is read nowhere", "training/engine.py", "optim.num_cycles", "0.5"),
    Fault(
        "loss.weight-options", "the mean counts padding", CORRECTION, "masked_mean(weights, counted)", "weights.mean()"
    ),
    Fault(
        "loss.rejection",
        "masked tokens come back",
        CORRECTION,
        "kept = response_mask.bool()",
        "kept = torch.ones_like(response_mask).bool()",
    ),
]
