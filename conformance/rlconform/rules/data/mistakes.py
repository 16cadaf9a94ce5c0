"""Rows, templates and tokenizers with which a job runs to its end, and cannot learn."""

from pathlib import Path

from rlconform.rules.data.datasets import prompts, request, row
from rlconform.rules.data.rows import parquet, sft_row
from rlconform.rules.shared.checkpoints import update
from rlconform.rules.tokens.templates import own_model
from rlconform.testing import Backend, Oracle, Workspace, cases, require, rule
from rlconform.testing.own import model_location

CANNOT_LEARN = "A model learns only from what it is shown"
QUESTION = "How many apples are left?"


def path_for_a_template(folder: Path) -> None:
    """As when a file's name is given where its text belongs."""
    (folder / "chat_template.jinja").write_text("mine.jinja")


def mislabelled_tokenizer(folder: Path) -> None:
    """A byte-level vocabulary under the name of a SentencePiece one."""
    update(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")


CHECKPOINTS = {"template-path": path_for_a_template, "mislabelled-tokenizer": mislabelled_tokenizer}


@rule("data.prompt-text", level="should", source="The checkpoint's tokenizer.json, read by the tokenizers library")
@cases(checkpoint=CHECKPOINTS, tier="full")
@cases(checkpoint=own_model, held_to="must")
def prompt_text(backend: Backend, oracle: Oracle, files: Workspace, checkpoint: str) -> None:
    """A prompt's ids decode to a text that holds its row's, or the job is refused.

    A template that leaves the row out, or a tokenizer class that does not fit its vocabulary, raises nothing. Loading
    the tokenizer as the stack does would share the second fault.
    """
    stored = [parquet(row(QUESTION))]
    if checkpoint in CHECKPOINTS:
        path, control = files.checkpoint("llama", CHECKPOINTS[checkpoint]), request(files.checkpoint("llama"), stored)
        if backend.attempt(request(path, stored), control=control, cause="template|tokenizer").refusal:
            return
    else:
        path = model_location(backend.options.model or "")
        oracle.call("template.describe", path=path)  # Without a verdict, if it is out of reach.
    text = oracle.call("loading.decode_by_the_file", path=path, ids=prompts(backend, path, stored)[0])
    require(QUESTION in text, "a prompt does not hold its row's text", expected=QUESTION, observed=text[-120:])


@rule("data.sft-cut-off", level="should", source=CANNOT_LEARN)
@cases(truncation=["right"], tier="full")
def sft_cut_off(backend: Backend, files: Workspace, truncation: str) -> None:
    """An SFT row whose reply lies past `max_length` is refused, or left out.

    With only such rows, the loss is 0 at each step, and nothing is trained.
    """
    path, messages = files.checkpoint("llama"), [*row(QUESTION)["prompt"], {"role": "assistant", "content": "Two."}]
    asked = sft_row(path, messages, {}, max_length=8, truncation=truncation)
    reply = backend.attempt(asked, control=sft_row(path, messages, {}), cause="length|empty|no .*token|0 examples")
    trained = reply.refusal or all(any(item["mask"]) for item in reply.answer)
    require(trained, "no token of a row is trained", expected="a refusal", observed="rows without a trained token")
