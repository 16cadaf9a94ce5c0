"""A job's data: what is wrong with its files, and the samples that take their place."""

import re
from pathlib import Path
from typing import Any

from rlconform.backends.rehearsal.job import DATASET_PATH, SPLITS, UserJob
from rlconform.backends.rehearsal.rows import MOST_ROWS, Row, Survey, of_parquet, of_rows
from rlconform.backends.rehearsal.template import Template

MOST_FILES, LARGEST_JSON = 16, 2 * 10**9
NAMES = ("training", "validation")


def messages_key(job: UserJob) -> str:
    return job["data.messages_key"] or "messages" if job.is_sft else job["data.prompt_key"] or "prompt"


def survey_files(job: UserJob) -> list[list[Survey]]:
    """For each split."""
    splits: list[list[Survey]] = [[] for _ in SPLITS]
    for key, split in zip(SPLITS, splits, strict=True):
        absent = job.answer["absent"].get(key, ())
        for place, file in enumerate(Path(path).expanduser() for path in job.paths(key) if path not in absent):
            is_json = file.suffix != ".parquet"
            if place >= MOST_FILES or not file.is_file() or (is_json and file.stat().st_size > LARGEST_JSON):
                job.skip(f"The rows of {file}.")
                continue
            with job.trying("file", str(file), lambda _: not job[DATASET_PATH] and not job.program.own):
                column = messages_key(job)
                split.append(
                    of_rows(file, job.scripts.read_rows(file), column) if is_json else of_parquet(file, column)
                )
                if split[-1].total > MOST_ROWS:
                    job.skip(f"The rows of {file} after the first {MOST_ROWS:,}.")
    if splits[0] and len(splits[0]) == len(job.paths(SPLITS[0])) and not job[DATASET_PATH]:
        total, most = sum(survey.total for survey in splits[0]), job["data.train_max_samples"]
        job.answer["facts"]["training_rows"] = min(total, most) if isinstance(most, int) and most > 0 else total
    return [[survey for survey in split if survey.rows] for split in splits]


def plain_rows(job: UserJob) -> list[list[Survey]]:
    """For a job whose files or whose model are not here."""
    rows = []
    for number in range(4):
        question = {"role": "user", "content": f"What follows {number}?"}
        row: dict[str, Any] = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": str(number + 1)}}
        row[messages_key(job)] = [question, {"role": "assistant", "content": "More."}] if job.is_sft else [question]
        rows.append(Row(Path("rows.parquet"), number, row | {"extra_info": {"index": number}}))
    return [[Survey(Path("rows.parquet"), len(rows), rows=rows)], []]


def use_rows(job: UserJob, splits: list[list[Survey]], batch: int, only: list[Row] | None = None) -> None:
    """The samples take the place of the files, in their order, with enough rows for a batch."""
    for key, split in zip(SPLITS, (splits[0], splits[1] or splits[0]), strict=True):
        parts = [(survey, [row for row in survey.rows if only is None or row in only]) for survey in split]
        parts = [(survey, rows) for survey, rows in parts if rows] or [(split[0], split[0].rows[:1])]
        lacking = batch - sum(len(rows) for _, rows in parts[:-1])
        names = (job.scratch / f"{key}-{only is None}-{number}" for number in range(len(parts)))
        files = [
            survey.write(name, rows, lacking * (survey is parts[-1][0]))
            for name, (survey, rows) in zip(names, parts, strict=True)
        ]
        job.set({key: files if job.paths(key) else job[key]})


def check_counts(job: UserJob, splits: list[list[Survey]]) -> None:
    rows, batch = job.answer["facts"].get("training_rows"), job.size("data.train_batch_size")
    if rows is not None and rows < batch:
        title = f"The training files have {rows} rows, and a batch takes {batch}"
        title += " (after data.train_max_samples)" * (rows == job["data.train_max_samples"])
        job.report(True, title, "Not one step can be made.", "Add rows, or lower data.train_batch_size.")
    for survey in (survey for split in splits for survey in split if not job[DATASET_PATH]):
        for part, what, effect in (
            ("has_text", "text in its messages", "The model is asked nothing."),
            ("has_truth", "ground truth", "A scorer that compares with it can pay no answer."),
        ):
            lacking = [kind for kind in survey.counts if not getattr(kind, part)]
            sources = {kind.source for kind in survey.counts if kind not in lacking}
            if odd := [kind for kind in lacking if kind.source in sources]:  # A whole source may do without.
                first, count = min(map(survey.firsts.__getitem__, odd)), sum(map(survey.counts.__getitem__, odd))
                title = f"{Row(survey.file, first, None)} has no {what}"
                job.report(False, title + f", nor have {count - 1:,} more" * (count > 1), effect, "Mend or drop them.")


def _share_over(survey: Survey, template: Template, limit: int) -> tuple[float, int]:
    """How many rows are longer, and the most tokens. A line through the spread gives tokens from letters."""
    import numpy

    letters, lengths = numpy.concatenate(survey.letters), dict[int, int]()
    for index, messages in survey.spread.items():
        if (length := template.length(messages)) is not None:
            lengths[index] = length
    if not lengths or max(lengths.values()) <= limit:
        return 0, 0
    places, tokens = list(lengths), list(lengths.values())
    line = numpy.linalg.lstsq(numpy.stack([letters[places], numpy.ones(len(places))], 1), tokens, rcond=None)[0]
    estimates = letters * line[0] + line[1]
    estimates[places] = tokens
    return int((estimates.round() > limit).sum()), max(tokens)


def check_lengths(job: UserJob, splits: list[list[Survey]], template: Template) -> None:
    key = "data.max_length" if job.is_sft else "data.max_prompt_length"
    for name, split in zip(NAMES, splits, strict=True):
        found = [_share_over(survey, template, job.size(key)) for survey in split]
        over, total = sum(count for count, _ in found), sum(sum(map(len, survey.letters)) for survey in split)
        sources = {kind.source for survey in split for kind in survey.counts} - {None}
        if total:
            about = f"{total:,} rows" + f" of {', '.join(sorted(map(str, sources))[:8])}" * bool(sources)
            job.answer.setdefault("data", {})[name] = f"{about}; {over / total:.1%} are longer than {key}"
        if not over or (name != NAMES[0] and job.paths(SPLITS[1]) == job.paths(SPLITS[0])):
            continue
        about = "" if all(len(survey.spread) == survey.total for survey in split) else "About "
        title = f"{about}{over:,} of the {total:,} {name} {'rows' if job.is_sft else 'prompts'} are longer than {key}"
        fix, filters = f"Set {key}={max(most for _, most in found)} or more", job["data.filter_overlong_prompts"]
        if job.is_sft or not filters:
            stops = job["data.truncation"] == "error"
            effect = "They stop the job, or are cut." if stops else "They are cut, and may lose their question."
            job.report(
                False, title, effect, f"{fix}." if job.is_sft else f"{fix}, or data.filter_overlong_prompts=true."
            )
        elif over * 20 > total:
            share = re.sub(r"^100%", "all", f"{over / total:.0%}")
            job.report(over == total and not about, title, f"The filter leaves {share} of them out.", f"{fix}.")
