"""As `faults.py`, for users' mistakes that a stack lets through. Nothing here uses rlconform."""

from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import openrlhf_faults
import skyrl_faults
from direct import LLAMA, USER, compose, edited, get, model_config, parquet, sft_row, tensor
from direct_jobs import as_dataclass, calls_in, one_rank
from registry import fault
from trl_faults import trainer_of

TEMPLATE, TOKENIZER = r"data\.prompt-text/template", r"data\.prompt-text/mislabelled"
RANDOM, DROPOUT = r"update\.loaded-weights", r"update\.no-dropout"
QUESTION = {"role": "user", "content": "How many?"}


def path_for_a_template():
    (folder := edited("llama", "config.json")).joinpath("chat_template.jinja").write_text("mine.jinja")
    return str(folder)


def mislabelled():
    return str(edited("llama", "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast"))


def loses_spaces(tokenizer):
    return "Howmany" in tokenizer.decode(tokenizer.encode(QUESTION["content"]))


def with_dropout():
    return str(edited("llama", "config.json", attention_dropout=0.5))


def varies(model):
    return not model(tensor([[60, 61, 62]])).logits.equal(model(tensor([[60, 61, 62]])).logits)


def renamed():
    safetensors, file = import_module("safetensors.torch"), edited("llama", "config.json") / "model.safetensors"
    tensors = safetensors.load(file.read_bytes())
    safetensors.save_file({key.replace("mlp.", "mlp._orig_mod."): tensors[key] for key in tensors}, file)
    return str(file.parent)


def is_random(model):
    stored = import_module("safetensors.torch").load_file(f"{LLAMA}/model.safetensors")
    return not model.model.layers[0].mlp.up_proj.weight.bfloat16().equal(stored["model.layers.0.mlp.up_proj.weight"])


def verls_engine(path, dtype="fp32"):
    """With the model that it builds."""
    module = import_module("verl.workers.engine.fsdp.transformer_impl")
    config = model_config(path, override_config={"attn_implementation": "sdpa"}, use_remove_padding=False)
    config.model_type = "language_model"
    engine = mock.Mock(module.FSDPEngine, model_config=config, device_mesh=None, ulysses_sequence_parallel_size=1)
    engine.engine_config, engine.use_remove_padding = SimpleNamespace(model_dtype=dtype), False
    with one_rank(), mock.patch.object(module, "get_init_weight_context_manager", return_value=nullcontext):
        engine.module = module.FSDPEngine._build_module(engine)
    return engine


@fault(TEMPLATE)
def a_template_may_leave_the_row_out():
    """With `custom_chat_template=mine.jinja`, the dataset keeps every row, and each prompt is that name."""
    tokenizer = model_config(LLAMA, custom_chat_template="mine.jinja").tokenizer
    rows = get("utils.dataset.rl_dataset.RLHFDataset")(parquet([{"prompt": [USER]}]), tokenizer, compose().data)
    return tokenizer.apply_chat_template(rows[0]["raw_prompt"], tokenize=False) == "mine.jinja"


@fault(TOKENIZER)
def a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(model_config(mislabelled()).tokenizer)


@fault(r"data\.sft-cut-off")
def sft_takes_rows_without_a_reply():
    """A row whose reply is cut off by `max_length` is kept, with no trained token."""
    return not sft_row(max_length=4, truncation="right")["loss_mask"].any()


@fault(RANDOM)
def missing_weights_are_random():
    """The engine builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(verls_engine(renamed()).module)


@fault(DROPOUT)
def the_update_has_dropout():
    """The engine's training mode turns a checkpoint's dropout on."""
    engine, module = verls_engine(with_dropout()), import_module("verl.workers.engine.fsdp.transformer_impl")
    engine.ulysses_parallel_group = engine.ulysses_device_mesh = None
    module.EngineTrainModeCtx(engine, disable_auto_offload=True).__enter__()
    return varies(engine.module)


@fault(r"run\.kept-updates")
def bfloat16_weights_lose_their_updates():
    """With `model_dtype=bf16`, a step at the default rate leaves nine weights in ten as they were."""
    model, config = verls_engine(LLAMA, "bf16").module, as_dataclass(compose().actor_rollout_ref.actor.optim)
    before = (weights := model.lm_head.weight).clone()
    model(tensor([[60, 61]]), labels=tensor([[60, 61]])).loss.backward()
    get("workers.config.optimizer.build_optimizer")(model.parameters(), config).step()
    return (weights == before).float().mean() > 0.9


@fault(r"rollout\.own-call")
def the_default_format_misses_qwen3_5_calls():
    """`multi_turn.format` is `hermes` for any model, and finds no call in what Qwen3.5's template writes."""
    call = "<tool_call>\n<function=f>\n<parameter=value>\non\n</parameter>\n</function>\n</tool_call>"
    default = compose().actor_rollout_ref.rollout.multi_turn.format
    return calls_in(default, call) == [] != calls_in("qwen3_coder", call)


@fault(r"reward\.near-miss")
def scorers_ignore_units():
    """The scorers for maths pay for 5 cm where the answer is 5 m."""
    score = get("utils.reward_score.default_compute_score")
    return score("lighteval/MATH", r"\boxed{5 \text{ cm}}", r"5 \text{ m}") == 1


@fault(r"reward\.opened-thought")
def the_form_needs_an_opening_tag():
    """Geometry3K's tenth for the form needs `<think>` in the response, though the prompt may have ended in it."""
    return get("utils.reward_score.default_compute_score")("hiyouga/geometry3k", r"x</think>\boxed{7}", "7") == 0.9


@fault(TEMPLATE, "trl")
def trl_a_template_may_leave_the_row_out():
    """The trainer samples from a prompt that is only the template's own text."""
    trainer = trainer_of([{"prompt": [USER]}] * 2, "template", path_for_a_template())
    batch = trainer._generate_and_score_completions([{"prompt": [USER]}] * 2)
    return trainer.processing_class.decode(batch["prompt_ids"][0]) == "mine.jinja"


@fault(RANDOM, "trl")
def trl_missing_weights_are_random():
    """The trainer builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(trainer_of([{"prompt": "?"}] * 2, "renamed", renamed()).model)


@fault(DROPOUT, "trl")
def trl_the_update_has_dropout():
    """`disable_dropout` is off by default, and does not reach a config's `attention_dropout`."""
    return varies(trainer_of([{"prompt": "?"}] * 2, "dropout", with_dropout(), disable_dropout=True).model.train())


@fault(TEMPLATE, "openrlhf")
def openrlhf_a_template_may_leave_the_row_out():
    """The dataset's prompt is only the template's own text."""
    strategy = mock.Mock(args=SimpleNamespace(data=SimpleNamespace(input_key="prompt", apply_chat_template=True)))
    tokenizer = openrlhf_faults.get("utils.get_tokenizer")(path_for_a_template(), mock.Mock(is_vlm=False))
    return openrlhf_faults.get("datasets.PromptDataset")([{"prompt": [USER]}], tokenizer, strategy).prompts == [
        "mine.jinja"
    ]


@fault(TOKENIZER, "openrlhf")
def openrlhf_a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(openrlhf_faults.get("utils.get_tokenizer")(mislabelled(), mock.Mock(is_vlm=False)))


@fault(RANDOM, "openrlhf")
def openrlhf_missing_weights_are_random():
    """The actor builds its model from a checkpoint that lacks some of its tensors."""
    return is_random(openrlhf_faults.get("models.Actor")(renamed(), attn_implementation="sdpa").model)


@fault(DROPOUT, "openrlhf")
def openrlhf_the_update_has_dropout():
    """The actor keeps a checkpoint's dropout, and each training step begins by turning that on."""
    return varies(openrlhf_faults.get("models.Actor")(with_dropout(), attn_implementation="sdpa").train().model)


def skyrls_model(path):
    with mock.patch.dict("sys.modules", {"flash_attn.bert_padding": mock.Mock()}):
        return skyrl_faults.get("backends.skyrl_train.workers.model_wrapper.HFModelWrapper")(path, bf16=False)


@fault(TEMPLATE, "skyrl")
def skyrl_a_template_may_leave_the_row_out():
    """The dataset keeps a row whose prompt is only the template's own text."""
    tokenizer = skyrl_faults.get("utils.tok.get_tokenizer")(path_for_a_template())
    rows = skyrl_faults.get("train.dataset.PromptDataset")(parquet([{"prompt": [USER]}]), tokenizer, 99, num_workers=1)
    return tokenizer.apply_chat_template(rows[0][0], tokenize=False) == "mine.jinja"


@fault(TOKENIZER, "skyrl")
def skyrl_a_mislabelled_tokenizer_is_accepted():
    """A byte-level tokenizer whose config names `LlamaTokenizerFast` loads, and drops every space."""
    return loses_spaces(skyrl_faults.get("utils.tok.get_tokenizer")(mislabelled()))


@fault(RANDOM, "skyrl")
def skyrl_missing_weights_are_random():
    """The worker's model is built from a checkpoint that lacks some of its tensors."""
    return is_random(skyrls_model(renamed()).model)


@fault(DROPOUT, "skyrl")
def skyrl_the_update_has_dropout():
    """The worker's model keeps a checkpoint's dropout, and each training pass begins by turning that on."""
    return varies(skyrls_model(with_dropout()).train().model)
