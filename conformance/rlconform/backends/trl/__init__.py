"""The adapter of TRL's RLOO, GRPO and SFT trainers. They have no Hydra config, no critic and no token-level rewards."""

import copy
import math
from collections import defaultdict
from typing import Any
from unittest import mock

from rlconform.backends.adapter import Adapter
from rlconform.backends.verl_like.training import live_values, over_response
from rlconform.backends.watch import Watch
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.maths import Advantages, LossWithMetrics, PerPosition
from rlconform.protocol.offers import Offers
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Message, StoredRows, Stream
from rlconform.protocol.training import Updated
from rlconform.resources import FIXTURES

LLAMA = str(FIXTURES / "checkpoints" / "llama")
LOSS_TYPES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"}


def loss_arguments(name: str, mode: str, options: Settings, scale: int) -> Settings:
    """verl's keys, as those of `GRPOConfig`."""
    if name == "sapo" and mode != "seq-mean-token-mean":
        raise Unsupported("TRL's sapo has one way to aggregate")
    clip = options.get("clip_ratio", 0.2)
    return {
        "loss_type": "sapo" if name == "sapo" else LOSS_TYPES[mode],
        "importance_sampling_level": "sequence" if name == "gspo" else "token",
        "epsilon": options.get("clip_ratio_low") or clip,
        "epsilon_high": options.get("clip_ratio_high") or clip,
        "delta": options.get("clip_ratio_c", 3.0) if name == "vanilla" else None,
        "sapo_temperature_pos": options.get("tau_pos", 1.0),
        "sapo_temperature_neg": options.get("tau_neg", 1.05),
        "max_completion_length": scale,
        "use_bias_correction_kl": False,
        "router_aux_loss_coef": 0.0,
        "vllm_importance_sampling_mode": "token_truncate",
    }


class TRLAdapter(Adapter):
    name, package = "trl", "trl"
    stand_ins = (
        "a scripted sampler",
        "the request's values in place of the model's log-probabilities, and of those that a step computed",
        "`use_vllm` set after the start, since TRL applies importance weights only then",
    )

    def offers(self) -> Offers:
        if self.device != "cpu":
            raise NotAdapted("the trl adapter runs only on the CPU")
        return {
            "estimators": ["rloo", "grpo"],
            "losses": ["vanilla", "gspo", "sapo"],
            "modes": list(LOSS_TYPES),
            "traits": ["one reward a response", "entropy bonus by token"],
        }

    def trainer(self, kind: str, model: str = LLAMA, rows: Any = None, **arguments: Any) -> Any:
        import datasets
        import trl

        common = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
        common |= {"disable_tqdm": True, "model_init_kwargs": {"dtype": "float32"}, "logging_steps": 1}
        rewards = {} if kind == "SFT" else {"reward_funcs": lambda score, **_: score}
        config = getattr(trl, f"{kind}Config")(**common | arguments)
        dataset = datasets.Dataset.from_list(rows or [{"prompt": "?", "score": 0.0}] * 8)
        trainer = getattr(trl, f"{kind}Trainer")(model=model, args=config, train_dataset=dataset, **rewards)
        trainer.model.train()
        return trainer

    def advantage(
        self, route: str, name: str, options: Settings, rewards: Any, mask: Any, groups: list[Any], **others: Any
    ) -> Advantages:
        if route != "function" or "dtype" in others:
            raise Unsupported("TRL has one route to its advantages, and takes rewards as Python numbers")
        by_size: dict[int, list[int]] = defaultdict(list)
        for group in dict.fromkeys(groups):
            by_size[groups.count(group)] += [row for row, other in enumerate(groups) if other == group]
        if 1 in by_size:
            raise Unsupported("TRL refuses groups of one in its config")
        advantages: dict[int, float] = {}
        for size, rows in by_size.items():  # A batch of TRL's has groups of one size.
            arguments = (
                {"scale_rewards": "group" if options.get("norm_adv_by_std_in_grpo", True) else "none"}
                if name == "grpo"
                else {}
            )
            arguments |= {"num_generations": size, "per_device_train_batch_size": size, "beta": 0.0}  # type: ignore[dict-item]
            trainer = self.once(f"{name} {arguments}", lambda: self.trainer(name.upper(), **arguments))  # noqa: B023
            samples = [[48, 293]] * len(rows)
            with mock.patch.object(
                trainer, "_generate_single_turn", return_value=samples if name == "rloo" else (samples, None, None)
            ):
                batch = trainer._generate_and_score_completions(
                    [{"prompt": "?", "score": sum(rewards[row])} for row in rows]
                )
            advantages.update(zip(rows, batch["advantages"].tolist(), strict=True))
        # TRL has one advantage a response, which its loss broadcasts over the tokens, and no returns.
        return {"advantages": [[advantages[row]] * len(bits) for row, bits in enumerate(mask)]}

    def policy_loss(
        self,
        name: str,
        mode: str,
        options: Settings,
        mask: Any,
        weights: Any = None,
        whole: Any = None,
        **fields: Any,
    ) -> LossWithMetrics:
        import torch

        if whole:
            raise Unsupported("TRL's trainer splits a batch itself: see the update rules")
        dtype = getattr(torch, fields.pop("dtype", "float32"))
        x, old, advantages = (
            torch.tensor(fields[key], dtype=dtype) for key in ("log_probs", "old_log_probs", "advantages")
        )
        rows = [row for column in (fields["advantages"], weights or ()) for row in zip(column, mask, strict=False)]
        if name == "gspo" and any(len({value for value, bit in zip(*row, strict=True) if bit}) > 1 for row in rows):
            raise Unsupported("TRL has GSPO, and not its form for advantages or weights that vary by token")
        arguments = loss_arguments(name, mode, options, len(mask[0]))
        trainer = self.once(f"loss {arguments}", lambda: self.trainer("GRPO", **arguments))
        live = torch.tensor(mask)
        inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), live)
        inputs |= {"advantages": advantages, "old_per_token_logps": old, "num_items_in_batch": live.sum()}
        if weights:  # TRL derives them from the sampler's log-probabilities.
            inputs["sampling_per_token_logps"] = old - torch.tensor(weights).log()
        trainer.use_vllm, trainer.current_gradient_accumulation_steps = bool(weights), 1
        with mock.patch.object(
            trainer, "_get_per_token_logps_and_entropies", return_value=(x.requires_grad_(), x.detach(), None)
        ):
            loss = trainer.compute_loss(trainer.model, inputs)
        loss.backward()
        gradient: Any = x.grad
        return {"loss": loss, "gradient": gradient, "metrics": None}

    def from_logits(self, name: str, logits: Any, labels: list[int], dtype: str) -> PerPosition:
        import torch
        from trl.trainer.utils import entropy_from_logits, selective_log_softmax

        x: Any = torch.tensor([logits], dtype=getattr(torch, dtype), requires_grad=True)
        values = entropy_from_logits(x) if name == "entropy" else selective_log_softmax(x, torch.tensor([labels]))
        values.sum().backward()
        return {"values": values[0], "gradient": x.grad[0]}

    def update(
        self,
        role: str,
        entrypoint: str,
        model: str,
        samples: list[dict[str, Any]],
        settings: Settings,
        split: dict[str, int],
        **others: Any,
    ) -> Updated:
        if role == "critic" or "tokens" in split or others["ranks"] > 1 or any(sample["images"] for sample in samples):
            raise NotAdapted("the trl adapter updates a text policy on one rank, in micro-batches of a fixed size")
        arguments = {
            "per_device_train_batch_size": split["size"],
            "gradient_accumulation_steps": len(samples) // split["size"],
        }
        arguments |= {"max_steps": 1, "max_grad_norm": 1e9, "bf16": others["dtype"] == "bfloat16"}  # type: ignore[dict-item]
        with Watch() as watch:
            if role == "sft":
                rows = [
                    {"input_ids": s["prompt"] + s["response"], "completion_mask": [0] * len(s["prompt"]) + s["mask"]}
                    for s in samples
                ]
                trainer = self.trainer("SFT", model, rows, completion_only_loss=True, **arguments)
                scores = None
                trainer.train()
            else:
                trainer, scores = self._update_policy(model, samples, settings, arguments)
            logged = trainer.state.log_history[0]
            watch.log(
                1, {f"{prefix}/{key}": logged[key] for prefix in ("train", "actor") for key in ("loss", "grad_norm")}
            )
        return watch.update_result(role, scores)

    def _update_policy(
        self, model: str, samples: list[dict[str, Any]], settings: Settings, arguments: dict[str, Any]
    ) -> Any:
        """The real `train`, whose batch gets the request's fields in place of those that it computed."""
        import torch

        if settings["policy_loss.loss_mode"] == "gspo":
            raise Unsupported("TRL has GSPO, and not its form for advantages or weights that vary by token")
        arguments |= loss_arguments(
            settings["policy_loss.loss_mode"], settings["loss_agg_mode"], settings, settings.get("loss_scale_factor", 8)
        )
        trainer = self.trainer(
            "GRPO",
            model,
            num_generations=2,
            temperature=settings["temperature"],
            beta=settings.get("kl_loss_coef", 0.0),
            entropy_coef=settings["entropy_coeff"],
            **arguments,
        )
        generate = trainer._generate
        prepare = trainer._generate_and_score_completions
        scores = dict[str, Any]()

        def scripted(prompts: Any) -> Any:
            trainer.rollout_func = lambda *_: {
                "logprobs": None,
                **{f"{a}_ids": [s[b] for s in samples] for a, b in (("prompt", "prompt"), ("completion", "response"))},
                "env_mask": [s["mask"] for s in samples],
            }
            return generate(prompts)

        def on_request(inputs: Any) -> Any:
            batch = prepare(inputs)
            ids, mask = (torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask"))
            width = batch["completion_ids"].shape[1]
            with torch.no_grad():
                scored = trainer._get_per_token_logps_and_entropies(
                    trainer.model, ids, mask, width, compute_entropy=True
                )
            scores.update(log_probs=live_values(samples, scored[0]), entropy=live_values(samples, scored[1]))
            for sample in samples:
                sample["sampled"] = [
                    old - math.log(w) for old, w in zip(sample["old_log_probs"], sample["weights"], strict=True)
                ]
            names = {
                "old_per_token_logps": "old_log_probs",
                "ref_per_token_logps": "ref_log_probs",
                "sampling_per_token_logps": "sampled",
            }
            trainer.use_vllm = True  # Its loss applies importance weights only then.
            fields = {
                name: torch.tensor([over_response(sample, key, width) for sample in samples])
                for name, key in names.items()
            }
            return batch | fields | {"advantages": torch.tensor([sample["advantages"][0] for sample in samples])}

        with mock.patch.multiple(trainer, _generate=scripted, _generate_and_score_completions=on_request):
            trainer.train()
        return trainer, scores

    def build_tokens(
        self,
        model: str,
        vision: bool,
        messages: list[Message],
        tools: Any,
        template_arguments: Any,
        samples: Any,
        stop_token_ids: Any,
        **_: Any,
    ) -> Stream:
        """The two functions from which GRPO's tool loop puts its stream together."""
        from transformers import AutoProcessor
        from trl.chat_template_utils import get_training_chat_template, is_chat_template_prefix_preserving

        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        contexts = [
            messages[start + 1 : end] for start, end in zip(replies, [*replies[1:], len(messages)], strict=False)
        ]
        results = [message for context in contexts for message in context]
        if any(m["role"] != "tool" or "name" not in m for m in results) or any(
            isinstance(m["content"], list) for m in messages
        ):
            raise NotAdapted("the trl adapter appends only named tool results, and only text")
        trainer = copy.copy(self.once("tokens", lambda: self.trainer("GRPO")))
        processor = self.once(model, lambda: AutoProcessor.from_pretrained(model))
        if tools and not is_chat_template_prefix_preserving(processor):  # As the trainer does when it is given tools.
            try:
                trainer.chat_template = get_training_chat_template(processor)
            except ValueError as error:
                raise Unsupported("TRL refuses at its start to run tools with this template") from error
        vars(trainer).update(
            processing_class=processor, _tokenizer=getattr(processor, "tokenizer", processor), _is_vlm=vision
        )
        vars(trainer).update(tools=tools, chat_template_kwargs=template_arguments, eos_token_ids=stop_token_ids)
        ids = list(map(int, trainer._tokenize_prompts([messages[: replies[0]] if replies else messages])[0][0]))
        for sample, context in zip(samples, contexts, strict=True):
            ids += sample["ids"] + list(map(int, trainer._get_tool_suffix_ids(context)))
        return {"ids": ids, "mask": []}

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        if "data.max_length" not in config:
            raise Unsupported("TRL's columns have fixed names")
        if len(files[0]["rows"]) > 1:
            raise NotAdapted("the trl adapter gives SFT one row at a time")
        (row,) = files[0]["rows"]
        *prompt, reply = row["messages"]
        if "images" in row or any(message["role"] == "assistant" for message in prompt):
            raise NotAdapted(
                "without markers in its template, TRL trains on one reply, and the adapter gives it only text"
            )
        trainer = self.trainer(
            "SFT", model, [{"prompt": prompt, "completion": [reply]}], max_length=config["data.max_length"]
        )
        batch = trainer.data_collator([trainer.train_dataset[0]])
        return [{"ids": batch["input_ids"][0], "mask": (batch["labels"][0] != -100).long(), "features": {}}]
