"""The confirmed faults of TRL."""

import importlib
import tempfile
from unittest import mock

from faults.direct import (
    FIXTURES,
    LLAMA,
    QWEN,
    RESULT,
    USER,
    custom_checkpoint,
    fixture_tokenizer,
    gradient_norm,
    raises,
    tensor,
    two_calls,
)
from faults.mistakes import DROPOUT, RANDOM, TEMPLATE, is_random, path_for_a_template, renamed, varies, with_dropout
from faults.registry import fault

ON_CPU = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}


def grpo_trainer(reward_funcs=lambda completions, **_: [0.0] * len(completions), processing_class=None, **keys):
    trl = importlib.import_module("trl")
    rows = importlib.import_module("datasets").Dataset.from_list([{"prompt": "?"}] * 8)
    trainer = trl.GRPOTrainer(
        LLAMA,
        reward_funcs,
        trl.GRPOConfig(**ON_CPU, max_completion_length=2, **keys),
        rows,
        processing_class=processing_class,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def entropy_gradient_norm(size):
    """Of the bonus alone, on two responses of unequal lengths."""
    trainer = grpo_trainer(entropy_coef=1.0)
    trainer.current_gradient_accumulation_steps = 2 // size
    ids, mask = tensor([[60, 61, 62, 63], [70, 71, 72, 73]]), tensor([[1, 1, 1, 1], [1, 0, 0, 0]])
    for rows in tensor([0, 1]).split(size):
        inputs = {"prompt_ids": ids[rows, :1], "prompt_mask": mask[rows, :1], "num_items_in_batch": mask.sum()}
        inputs |= {"completion_ids": ids[rows], "completion_mask": mask[rows], "advantages": rows * 0.0}
        trainer.compute_loss(trainer.model, inputs).backward()
    return gradient_norm(trainer.model)


def sft_gradient_norm(path, size):
    trl = importlib.import_module("trl")
    rows = [{"input_ids": list(range(60, end))} for end in (62, 80)]
    config = trl.SFTConfig(
        **ON_CPU,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=2 // size,
        max_steps=1,
        logging_steps=1,
    )
    trainer = trl.SFTTrainer(path, config, train_dataset=importlib.import_module("datasets").Dataset.from_list(rows))
    trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


def trainer_of(rows, folder, model=LLAMA, reward=None, parts=(), **keys):
    """By default its reward is a function of a sample's first token."""
    trl = importlib.import_module("trl")
    keys = {
        "num_generations": 2,
        "per_device_train_batch_size": 2,
        "max_completion_length": 4,
        "logging_steps": 1,
    } | keys
    return trl.GRPOTrainer(
        str(model),
        reward or (lambda completion_ids, **_: [float(ids[0] % 7) for ids in completion_ids]),
        trl.GRPOConfig(**ON_CPU | {"output_dir": folder} | keys),
        importlib.import_module("datasets").Dataset.from_list(rows),
        **dict(parts),
    )


def scripted(*lengths):
    """A `rollout_func` that answers each row with so many tokens as its prompt says."""

    def rollout(prompts, trainer):
        samples = [list(range(60, 60 + lengths[int(prompt)])) for prompt in prompts]
        return {"prompt_ids": [[50]] * len(prompts), "completion_ids": samples, "logprobs": None}

    return {"rollout_func": rollout}


def first_log(**keys):
    """Of one update on two prompts, whose samples have 8 tokens and 1."""
    keys = {"max_steps": 1, "max_completion_length": 8, "shuffle_dataset": False} | keys
    signs = iter([1.0, 0.0] * 2)
    reward = lambda prompts, **_: [next(signs) for _ in prompts]  # noqa: E731
    trainer = trainer_of([{"prompt": "0"}, {"prompt": "1"}], "trl", reward=reward, parts=scripted(8, 1), **keys)
    trainer.train()
    return trainer.state.log_history[0]


def parsed(template, text, opening="<|im_start|>assistant\n"):
    utilities, tokenizer = importlib.import_module("trl.chat_template_utils"), fixture_tokenizer()
    tokenizer.response_template = getattr(utilities, f"{template}_template")
    message = utilities.parse_response(tokenizer, tokenizer.encode(text), prefix=tokenizer.encode(opening))
    return [call["function"] for call in message.get("tool_calls", ())]


def pictured_rows():
    image = importlib.import_module("PIL.Image").new("RGB", (16, 24))
    return [{"prompt": [USER], "images": images} for images in ([image], [])]


@fault(
    "A chat template that leaves the row out is accepted",
    effect="Every prompt is the same text, and the job trains on it to its end.",
    harm="ruins",
    when="the template's file name is given in place of its text",
    workaround="Give the template's own text.",
    cases=TEMPLATE,
)
def trl_a_template_may_leave_the_row_out():
    """The trainer samples from a prompt that is only the template's own text."""
    trainer = trainer_of([{"prompt": [USER]}] * 2, "template", path_for_a_template())
    batch = trainer._generate_and_score_completions([{"prompt": [USER]}] * 2)
    return trainer.processing_class.decode(batch["prompt_ids"][0]) == "mine.jinja"


@fault(
    "Weights that the checkpoint lacks start as random numbers",
    effect="The job trains a model that is partly random, and only transformers' log says so.",
    harm="ruins",
    when="the checkpoint's tensors have other names, such as a doubled prefix",
    workaround="Rename the tensors.",
    cases=RANDOM,
)
def trl_missing_weights_are_random():
    """The trainer builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(trainer_of([{"prompt": "?"}] * 2, "renamed", renamed()).model)


@fault(
    "A checkpoint's dropout is on in the update, and off in the old log-probabilities",
    effect="The first ratio is noise, and clipping starts at once.",
    harm="biases",
    when="the model's config has dropout",
    workaround="Set its dropout to 0.",
    cases=DROPOUT,
)
def trl_the_update_has_dropout():
    """`disable_dropout` is off by default, and does not reach a config's `attention_dropout`."""
    return varies(trainer_of([{"prompt": "?"}] * 2, "dropout", with_dropout(), disable_dropout=True).model.train())


@fault(
    "GRPO gives an advantage to a group whose rewards are all equal",
    effect=(
        "The rounding error of the mean is divided by a deviation near zero. A group that teaches nothing moves "
        "the policy."
    ),
    harm="biases",
    reach="default",
    when="a group's rewards are one number that float32 rounds, such as 10.1",
    workaround='Return whole numbers or halves from the reward function, or set scale_rewards="none".',
    source="GRPOTrainer._generate_and_score_completions",
    cases=r"advantage\.formula",
)
def trl_equal_rewards_get_an_advantage():
    """GRPO divides the rounding error of a mean by a deviation near zero, so that equal rewards get an advantage."""
    trainer = grpo_trainer(
        reward_funcs=lambda completions, **_: [10.1] * 7, num_generations=7, per_device_train_batch_size=7
    )
    return trainer._generate_and_score_completions([{"prompt": "?"}] * 7)["advantages"][0] > 1e-3


@fault(
    "A NaN at a masked position, or an extreme ratio, spreads to the loss",
    effect="The step's gradient is not finite.",
    harm="ruins",
    cases=r"loss\.(masked|extreme-ratio)",
)
def trl_nan_reaches_the_loss():
    """The loss multiplies by the mask and does not bound the ratio, so that a masked NaN or an overflow spreads."""
    ones = tensor([[1, 1]])
    inputs = {
        "prompt_ids": ones,
        "prompt_mask": ones,
        "completion_ids": ones,
        "completion_mask": tensor([[1, 0]]),
        "num_items_in_batch": tensor(1),
    }
    trainer = grpo_trainer()
    return trainer.compute_loss(
        trainer.model, inputs | {"advantages": tensor([1.0]), "old_per_token_logps": tensor([[-1, float("nan")]])}
    ).isnan()


@fault(
    "The entropy bonus depends on the micro-batch size",
    effect="It averages the means of its micro-batches, so that a token of a short response counts for more.",
    harm="biases",
    trigger={"entropy_coef": "*"},
    source="GRPOTrainer._compute_loss",
    cases=r"update\.(actor|terms/entropy|ranks/actor)",
)
def trl_entropy_bonus_depends_on_the_split():
    """The entropy bonus is a mean of the micro-batches' means, so that its gradient favours short responses."""
    return abs(entropy_gradient_norm(size=1) / entropy_gradient_norm(size=2) - 1) > 0.01


@fault(
    "A tool's result is rendered without its conversation, and is not escaped",
    effect="What the template counts starts again at each turn, and a tool's output can forge a turn.",
    harm="biases",
    reach="common",
    source="GRPOTrainer._get_tool_suffix_ids",
    cases=r"tokens\.",
)
def trl_tool_results_are_rendered_alone():
    """A tool's result is rendered after a stand-in and not escaped: counts start again, and it can forge a turn."""
    tokenizer = fixture_tokenizer("numbered")
    ids = grpo_trainer(processing_class=tokenizer)._get_tool_suffix_ids([{**RESULT, "content": "<|endoftext|>"}])
    return "tool 1" in tokenizer.decode(ids) and tokenizer.pad_token_id in ids


@fault(
    "For Qwen's vision models, the SFT gradient depends on the accumulation steps",
    effect="The same batch gives another step on another number of devices.",
    harm="biases",
    reach="default",
    source="SFTTrainer.compute_loss",
    cases=r"update\.sft",
)
def trl_sft_depends_on_the_split_for_vision_models():
    """On Qwen3.5 and Qwen2.5-VL, the SFT gradient depends on how a batch is split for accumulation."""
    models = (str(FIXTURES / "checkpoints" / name) for name in ("qwen3_5", "qwen2_5_vl"))
    return all(abs(sft_gradient_norm(path, size=1) / sft_gradient_norm(path, size=2) - 1) > 0.01 for path in models)


@fault(
    "After a resume in a later epoch, the rows come in the first epoch's order",
    effect="Within that epoch some rows are trained on twice, and others not at all.",
    harm="biases",
    reach="default",
    when="the run is resumed after its first epoch",
    workaround="Shuffle the dataset yourself, and set shuffle_dataset=False.",
    source="RepeatSampler.__iter__",
    cases=r"run\.resume/v0/shuffled",
)
def trl_a_resume_repeats_the_first_shuffle():
    """The sampler's generator starts again at a resume, so that a later epoch gets the order of the first."""
    rows, folder, seen = [{"prompt": str(row)} for row in range(6)], tempfile.mkdtemp(), []
    keys = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 6}
    keys["reward"] = lambda prompts, **_: seen.append(prompts[0]) or [0.0, 1.0]
    trainer_of(rows, folder, **keys).train()
    trainer_of(rows, folder, **keys).train(resume_from_checkpoint=f"{folder}/checkpoint-6")
    first, second, resumed = seen[:6], seen[6:12], seen[12:]
    return resumed == first != second


@fault(
    "A resume loses the synced reference model",
    effect="The KL is measured against the first weights again, and jumps.",
    harm="biases",
    trigger={"sync_ref_model": True},
    when="the run is resumed",
    source="SyncRefModelCallback",
    cases=r"run\.resume/v0/synced",
)
def trl_a_resume_loses_the_synced_reference():
    """A checkpoint lacks the reference model, which is loaded from the first weights again."""
    rows, folder = [{"prompt": str(row)} for row in range(3)], tempfile.mkdtemp()
    keys = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "learning_rate": 0.01}
    keys |= {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 2}
    straight, resumed = (trainer_of(rows, folder, **keys) for _ in range(2))
    start = resumed.ref_model.lm_head.weight.clone()
    straight.train()
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    return resumed.ref_model.lm_head.weight.equal(start) and not straight.ref_model.lm_head.weight.equal(start)


@fault(
    "After a save that fails, the run does not resume",
    effect="The half-written checkpoint is the newest, and `resume_from_checkpoint=True` stops on it.",
    harm="ruins",
    reach="default",
    when="the disk fills up, or the job is killed, during a save",
    workaround="Name the checkpoint before it, or delete the broken one.",
    cases=r"run\.failed-save",
)
def trl_a_failed_save_blocks_the_resume():
    """A checkpoint is written under its final name, and a resume takes the newest, whole or not."""
    rows, folder = [{"prompt": str(row)} for row in range(3)], tempfile.mkdtemp()
    trainer_of(rows, folder, max_steps=1, save_strategy="steps", save_steps=1).train()
    with mock.patch("torch.save", side_effect=OSError("No space left on device")):
        raises(lambda: trainer_of(rows, folder, max_steps=2, save_strategy="steps", save_steps=1).train(True))
    return isinstance(raises(lambda: trainer_of(rows, folder, max_steps=2).train(True)), FileNotFoundError)


@fault(
    "The token mean depends on `steps_per_generation`",
    effect="Each generation is divided by its own tokens, so that a token of a short one counts for more.",
    harm="biases",
    trigger={"loss_type": ["dapo", "cispo", "vespo"]},
    when="steps_per_generation is below gradient_accumulation_steps",
    workaround="Leave steps_per_generation unset.",
    source="GRPOTrainer._compute_loss",
    cases=r"update\.split/vanilla/sampled",
)
def trl_the_token_mean_depends_on_steps_per_generation():
    """`dapo` divides by the tokens of a generation, and an update that spans two averages their means."""

    def loss_weights(steps_per_generation):
        keys = {"gradient_accumulation_steps": 2, "steps_per_generation": steps_per_generation, "max_steps": 1}
        trainer = trainer_of([{"prompt": "0"}, {"prompt": "1"}], "trl", parts=scripted(4, 1), **keys)
        with mock.patch.object(trainer, "_compute_loss", wraps=trainer._compute_loss) as loss:
            trainer.train()
        return {call.args[1]["num_items_in_batch"].item() * 2 / steps_per_generation for call in loss.call_args_list}

    return (loss_weights(2), loss_weights(1)) == ({10}, {16, 4})


@fault(
    "Which tokens `top_entropy_quantile` keeps depends on the micro-batch size",
    effect="With one sample in each, every response keeps that share of its tokens, however certain they are.",
    harm="biases",
    trigger={"top_entropy_quantile": "*"},
    source="GRPOTrainer.get_high_entropy_mask",
    cases=r"update\.split/\S+/top-entropy",
)
def trl_the_entropy_quantile_depends_on_the_split():
    """`top_entropy_quantile` takes its threshold from each micro-batch alone."""

    def norm(size):
        trainer = grpo_trainer(top_entropy_quantile=0.2)
        ids = tensor([[60, 61, 62, 63], [70, 71, 72, 73], [80, 81, 82, 83], [90, 91, 92, 93]])
        for rows in ids.split(size):
            inputs = {"prompt_ids": rows[:, :1], "prompt_mask": rows[:, :1] * 0 + 1, "num_items_in_batch": tensor(16)}
            inputs |= {"completion_ids": rows, "completion_mask": rows * 0 + 1, "advantages": rows[:, 0] / 100}
            trainer.compute_loss(trainer.model, inputs).backward()
        return gradient_norm(trainer.model)

    return abs(norm(1) / norm(4) - 1) > 0.01


@fault(
    "The logged entropy and KL depend on the micro-batch size",
    effect="They are means of the micro-batches' means. Two runs that train alike draw different curves.",
    harm="misleads",
    reach="default",
    source="GRPOTrainer.log",
    cases=r"metrics\.split",
)
def trl_logged_means_depend_on_the_split():
    """The logged `entropy` and `kl` are means of the micro-batches' means."""
    whole, singles = (
        first_log(per_device_train_batch_size=size, gradient_accumulation_steps=4 // size) for size in (4, 1)
    )
    return abs(whole["entropy"] - singles["entropy"]) > 0.01


@fault(
    '`trust_remote_code="no"` runs a checkpoint\'s own code',
    effect="In Python any text is true.",
    harm="misleads",
    when="the config is built in Python, with text in that field",
    workaround="Pass False.",
    cases=r"config\.boolean-trust",
)
def trl_text_grants_trust():
    """A config that is built in Python takes any text in `trust_remote_code` as true."""
    trainer = trainer_of([{"prompt": "?"}], "trl", custom_checkpoint("llama"), trust_remote_code="no")
    return type(trainer.processing_class).__name__ == "CustomTokenizer"


@fault(
    "A stock tokenizer stands in for a checkpoint's own, without a word",
    effect="The run goes on with other ids than the model was trained on.",
    harm="ruins",
    when="a Qwen checkpoint has a tokenizer of its own, and is not trusted",
    workaround="Set trust_remote_code=True, if you trust it.",
    cases=r"wiring\.substitution-warning",
)
def trl_a_stock_tokenizer_stands_in_silently():
    """Without trust, a Qwen checkpoint's own tokenizer gives way to a stock one."""
    trainer = trainer_of([{"prompt": "?"}], "trl", custom_checkpoint("qwen3_5"))
    return type(trainer.processing_class.tokenizer).__name__ != "CustomTokenizer"


@fault(
    "In SFT, a tool call gains the arguments of other rows' calls, as nulls",
    effect="The model is taught to write arguments that its tools do not have.",
    harm="biases",
    reach="common",
    when="the file is Parquet, and its calls differ in their arguments",
    workaround="Build the dataset with the `Json` feature for its messages.",
    cases=r"data\.sft-neighbours",
)
def trl_calls_gain_null_arguments():
    """From a Parquet file, a call has the arguments of other rows' calls as nulls, and SFT trains on them."""
    trl, rows = importlib.import_module("trl"), importlib.import_module("datasets").Dataset.from_parquet(two_calls())
    trainer = trl.SFTTrainer(LLAMA, trl.SFTConfig(**ON_CPU), train_dataset=rows)
    return "null" in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


@fault(
    "A batch of rows with and without images stops the run",
    effect="The processor is given `None` for a row's images, and raises.",
    harm="ruins",
    reach="common",
    workaround="Train on rows that all have images, or that all have none.",
    source="GRPOTrainer._generate_and_score_completions",
    cases=r"rollout\.mixed-media",
    jobs=r"(v0|grpo)/model=\w+-some-images$",
)
def trl_rows_without_images_stop_a_vision_run():
    """A row without images is given to the processor as `None`, which it refuses."""
    trainer = trainer_of(pictured_rows(), "trl", QWEN, per_device_train_batch_size=4, max_steps=1)
    return "NoneType" in str(raises(trainer.train))


@fault(
    "A streamed validation set with images stops SFT and DPO",
    effect="A batch keeps only as many patches of pixels as it has rows, and the first validation raises.",
    harm="ruins",
    when="`eval_dataset` is an `IterableDataset`, and `train_dataset` is not",
    workaround="Set `accelerator_config.dispatch_batches=False`.",
    source="SFTTrainer.__init__",
    jobs=r"(sft|dpo)/model=[\w-]+-images,plug-in=streamed-validation$",
)
def trl_streamed_validation_cuts_the_pixels():
    """Only a streamed training set turns off Accelerate's dispatcher, which cuts every tensor to the batch's size."""
    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    black, white = ([{"role": "assistant", "content": text}] for text in ("Black.", "White."))
    columns = {"SFT": {"messages": [USER, *black]}, "DPO": {"prompt": [USER], "chosen": black, "rejected": white}}

    def validate(kind, **keys):
        rows = datasets.Dataset.from_list([columns[kind] | {"images": pictured_rows()[0]["images"]}] * 2)
        config, trainer = getattr(trl, f"{kind}Config")(**ON_CPU, **keys), getattr(trl, f"{kind}Trainer")
        return raises(trainer(QWEN, args=config, train_dataset=rows, eval_dataset=rows.to_iterable_dataset()).evaluate)

    return all(
        validate(kind) and not validate(kind, accelerator_config={"dispatch_batches": False}) for kind in columns
    )


@fault(
    "A micro-batch without images stops a run in which other samples have them",
    effect="Qwen's vision tower is given an empty tensor, and raises.",
    harm="ruins",
    when="a `rollout_func` gives samples with and without images",
    source="GRPOTrainer._get_per_token_logps_and_entropies",
    cases=r"update\.(log-probs|actor)/\S+/image",
    raises="it raised",
)
def trl_a_micro_batch_without_images_stops_a_vision_run():
    """Where only some samples have images, a micro-batch without any gives the model an empty tensor of pixels."""

    def rollout(prompts, trainer):
        ids = trainer._tokenize_prompts(prompts)[0]
        return {"prompt_ids": ids, "completion_ids": [[60, 61]] * len(ids), "logprobs": None}

    def step(size):
        keys = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "max_steps": 1}
        return raises(trainer_of(pictured_rows(), "trl", QWEN, parts={"rollout_func": rollout}, **keys).train)

    return not step(4) and isinstance(step(1), RuntimeError)


@fault(
    "A tool's text argument loses its indentation",
    effect="A tool that edits or runs code gets other code than the policy wrote.",
    harm="biases",
    reach="common",
    when="the model writes its calls as Qwen3.5 or GLM does",
    source="parse_response",
    cases=r"rollout\.call-arguments",
)
def trl_arguments_lose_their_indentation():
    """The parsers for Qwen3.5 and GLM strip an argument's white space."""
    text = "<tool_call>\n<function=run>\n<parameter=code>\n    return 1\n</parameter>\n</function>\n</tool_call>"
    return parsed("qwen3_5", text) == [{"name": "run", "arguments": {"code": "return 1"}}]


@fault(
    "With Gemma 4, a call of a tool whose name has a dash is missed",
    effect="The episode ends as if the policy had given its answer.",
    harm="biases",
    workaround="Name the tool with underscores.",
    source="parse_response",
    cases=r"rollout\.calls/gemma4",
)
def trl_gemma_misses_a_name_with_a_dash():
    """The parser for Gemma 4 takes only letters, digits and underscores as a tool's name."""
    plain, dashed = (
        parsed("gemma4", f"<|tool_call>call:{name}{{}}<tool_call|>", "<|turn>model\n") for name in ("ab", "a-b")
    )
    return len(plain) == 1 and dashed == []


@fault(
    "One broken tool call makes the whole turn count as text",
    effect="The sound calls before it are not run, and the episode ends.",
    harm="biases",
    reach="common",
    when="a turn has several calls, and a later one is cut off or malformed",
    source="parse_response",
    cases=r"rollout\.broken-call",
)
def trl_a_broken_call_costs_the_whole_turn():
    """If one call of a turn does not parse, the whole turn is taken as text."""
    whole = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    return len(parsed("qwen3", whole)) == 1 and parsed("qwen3", whole + "\n<tool_call>\n{") == []
