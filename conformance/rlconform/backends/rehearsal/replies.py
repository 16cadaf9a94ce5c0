"""Whether the rows of an SFT job have replies to train on, and whether those end."""

from pathlib import Path
from typing import Any

from rlconform.backends.rehearsal.checkpoint import folder_of, stop_ids
from rlconform.backends.rehearsal.job import UserJob
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.template import Template


def check_replies(job: UserJob, template: Template, items: dict[Row, Any]) -> bool:
    """`items` are the dataset's. Returns whether any has a trained token."""
    ids, masks = ({row: list(map(int, item[key])) for row, item in items.items()} for key in ("input_ids", "loss_mask"))
    replies = {row: [token for token, bit in zip(ids[row], masks[row], strict=True) if bit] for row in items}
    idle, trained = ([row for row in items if bool(replies[row]) == wanted] for wanted in (False, True))
    shown = (trained or idle)[0]
    job.answer["episode"] = template.shown(str(shown), ids[shown], masks[shown])
    if idle:
        title = f"{len(idle)} of the first {len(items)} rows have no token to train on, such as {idle[0]}"
        if any(message["role"] == "assistant" for message in idle[0].values.get(job["data.messages_key"]) or ()):
            job.report(not trained, title, "data.max_length cuts off the reply.", "Raise data.max_length.")
        else:
            job.report(not trained, title, "It has no reply.", "Give it a message whose role is assistant.")
    stops = stop_ids(folder_of(job[job.model_key]) or Path(), template.tokenizer)
    if trained and not any(set(stops) & set(reply) for reply in replies.values()):
        decode = template.tokenizer.decode
        effect = f"A reply ends in {decode(replies[shown][-3:])!r}, and a sampler stops only at {decode(stops)!r}."
        fix = "End a turn with that token in the chat template, or add the turn's last token to eos_token_id."
        job.report(False, "The model does not learn to stop", effect, fix)
    return bool(trained)
