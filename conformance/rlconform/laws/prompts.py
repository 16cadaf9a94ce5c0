"""From the data to the prompt."""

from rlconform.protocol.record import Record
from rlconform.testing import Oracle, law, require

TOKENIZER = "The checkpoint's tokenizer.json, read by the tokenizers library"


@law("law.prompt-text", needs=["model", "rows.text"], source=TOKENIZER, harm="ruins")
def prompt_text(record: Record, oracle: Oracle) -> None:
    """The prompt that is trained on decodes to a text that holds its row's.

    A model learns only from what it is shown.
    """
    for row in (row for step in record["steps"] for row in step["rows"]):
        text = oracle.call("loading.decode_by_the_file", path=record["model"], ids=row["prompt"])
        require(row["text"] in text, "a prompt lacks its row's text", expected=row["text"], observed=text[-120:])
