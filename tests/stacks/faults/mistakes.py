"""Checkpoints and rows with a user's mistake in them, which several stacks let through."""

from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from faults.direct import LLAMA, edited, model_config, tensor
from faults.direct_jobs import one_rank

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
