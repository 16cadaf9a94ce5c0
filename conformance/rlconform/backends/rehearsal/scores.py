"""Whether a policy can learn from what the job's reward paid."""

import math
import re

from rlconform.backends.rehearsal.data import messages_key
from rlconform.backends.rehearsal.job import REWARD_PATH, UserJob
from rlconform.backends.rehearsal.rewards import SECONDS, SLOT, Reward, Trial
from rlconform.backends.rehearsal.rows import Row
from rlconform.backends.rehearsal.template import CLOSING, OPENING, Template

NAME_THE_FORM = "If a right answer has another form, name it, as in --answer 'The result is {answer}.'"
MARKS = ("boxed", "####", "Answer:", "<answer>")  # By which a prompt asks for a form.
NO_DIFFERENCE = 1e-3


def check_scores(job: UserJob, reward: Reward, training: list[Row]) -> None:
    """The job's own calls decide. `training` has the rows of that split."""

    def group_of(trial: Trial) -> tuple[bool, str]:
        return trial.row in training, str(trial.row.source)

    tried, reported = reward.in_the_job or reward.alone, set[str]()
    for trains, source in sorted(set(map(group_of, tried)), reverse=True):
        trials, alone = (
            [each for each in those if group_of(each) == (trains, source)] for those in (tried, reward.alone)
        )
        works = any(trial.tells_apart for trial in trials)
        works_alone = tried is not reward.alone and any(trial.tells_apart and not trial.errors for trial in alone)
        before = len(job.answer["mistakes"]) + len(job.answer["setbacks"])
        if source in reported:  # Its training rows have shown it.
            continue
        if any(trial.needs_more for trial in trials):
            job.skip(f"The scores of {source}: the reward asks a service, writes elsewhere, or takes over {SECONDS} s.")
        elif failing := [trial for trial in trials if trial.errors]:
            _report_error(job, failing[0], works_alone, in_the_job=tried is not reward.alone)
        elif lost := [trial for trial in trials if trial.unreachable > trial.right + NO_DIFFERENCE]:
            title = f"No response can earn the whole reward of {source}: {lost[0].right:g}, of {lost[0].unreachable:g}"
            job.report(trains and not works, title, *_why_unreachable(reward.template))
        elif works:
            _check_what_pays(job, trials[0], reward.template)
        else:
            _report_no_difference(job, trials, works_alone, trains)
        if len(job.answer["mistakes"]) + len(job.answer["setbacks"]) > before:
            reported.add(source)
    paid = [score for trial in tried for score in (*trial.earned.values(), trial.wrong) if math.isfinite(score)]
    job.answer["facts"]["whole_scores"] = bool(paid) and all(score % 0.5 == 0 for score in paid)
    if reward.errors and not any(trial.errors or trial.needs_more for trial in reward.in_the_job):
        job.fail("reward", "an episode of the shrunk job", reward.errors[0], False)


def _report_error(job: UserJob, trial: Trial, works_alone: bool, in_the_job: bool) -> None:
    error, always, built_in = trial.errors[0], trial.right == trial.wrong == -math.inf, not job[REWARD_PATH]
    if isinstance(error, ImportError) and built_in:
        job.skip(f"The scores of {trial.row.source}: {error}.")
    else:
        its_own = in_the_job and (isinstance(error, KeyError | NameError) or "and no number" in str(error))
        job.fail(
            "reward",
            str(trial.row),
            error,
            always and (its_own or works_alone or built_in or _is_of_any_response(error)),
        )


def _is_of_any_response(error: BaseException) -> bool:
    """An unknown data source, a missing column or a wrong signature, as against what a made-up response may cause."""
    wrong_call = isinstance(error, TypeError) and re.search(r"keyword argument|required .*argument", str(error))
    missing = isinstance(error, KeyError) and error.args[0] in ("reward_model", "ground_truth", "data_source", "score")
    return bool(wrong_call or missing or isinstance(error, NotImplementedError))


def _why_unreachable(template: Template | None) -> tuple[str, str]:
    if template and template.ending.endswith((OPENING, CLOSING)):
        cause = f"The reward pays for an opening {OPENING}, and the chat template puts that into the prompt."
        return cause, f"Let the reward do without it, or take it out of {template.custom_key}."
    cause = "The reward gets a response without its special tokens, and pays for one of those."
    return cause, "Let the reward do without it, or do not mark that token as special."


def _is_structured(truth: object) -> bool:
    """As test cases are."""
    names_it = isinstance(truth, dict) and {"target", "answer"} & truth.keys()
    return not names_it and str(truth).startswith(("{", "["))


def _report_no_difference(job: UserJob, trials: list[Trial], works_alone: bool, trains: bool) -> None:
    first, truths, named = trials[0], [trial.row.truth for trial in trials], job.request.answer
    title = f"The reward of {first.row.source} pays a right answer no more than a wrong one"
    effect = "Nothing moves the model towards right answers." if trains else "Its validation score tells nothing."
    if works_alone:
        cause = "It does when it is called alone, on the main thread, and a timeout by signal works only there."
        job.report(trains, title, f"{effect} {cause}", "Turn that timeout off, or score in a process of its own.")
    elif not named and any(map(_is_structured, truths)):
        job.skip(f"The scores of {first.row.source}: no right answer follows from its ground truth.")
    else:
        known_form = named or (not job[REWARD_PATH] and (len(trials) > 1 or type(truths[0]) is not str))
        text = first.form.replace(SLOT, first.answers[0])
        seen = f"For {first.row}, with the ground truth {truths[0]!r:.60}, {text!r:.80} earns {first.right:g}"
        fix = "Mend the reward, or the type and the form of the ground truth." if known_form else NAME_THE_FORM
        if isinstance(truths[0], int | float):
            fix = f"The ground truth is a number, which equals no text. {fix}"
        job.report(bool(trains and known_form), title, f"{effect} {seen}, and a wrong one {first.wrong:g}.", fix)


def _check_what_pays(job: UserJob, trial: Trial, template: Template | None) -> None:
    """Of a reward that does tell right from wrong."""
    reward, best = f"The reward of {trial.row.source}", trial.right - NO_DIFFERENCE
    if trial.tells_apart and trial.empty >= best:
        effect = f"{trial.form.replace(SLOT, '')!r} earns {trial.empty:g}, and a policy can learn to say just that."
        job.report(
            False, f"{reward} pays an empty answer as it does the right one", effect, "Compare the whole answer."
        )
    if trial.on_one_line > trial.right * 1.05 + NO_DIFFERENCE:  # More than a length penalty would give.
        effect = f"The same response earns {trial.on_one_line:g} on one line, and {trial.right:g} on several."
        job.report(False, f"{reward} pays less for a thought with a line break", effect, "Match with re.DOTALL.")
    prompt = (
        f"{trial.row.values.get(messages_key(job), trial.row.values.get('raw_prompt'))} {template and template.ending}"
    )
    asked = [mark for mark in MARKS if mark.lower() in prompt.lower()]
    paying = [form for form, earned in trial.earned.items() if earned > trial.wrong]
    if asked and not job.request.answer and not any(all(m in asked for m in MARKS if m in form) for form in paying):
        title = f"{trial.row} asks for {' and '.join(asked)}, and the reward pays for {trial.form!r}"
        job.report(False, title, "A model that follows its prompt earns nothing.", "Ask for the form that is scored.")
