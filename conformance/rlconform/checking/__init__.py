"""`rlconform check`: from a launch script to the findings that its jobs would meet."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.checking import job as jobs
from rlconform.checking.clients import RehearsalClient, project_session
from rlconform.checking.job import Job
from rlconform.checking.problems import of_the_rehearsal, of_the_script, problem
from rlconform.checking.record import of_the_record
from rlconform.checking.selection import cases_of, own_model
from rlconform.engine.judging import describe_backend, run_cases
from rlconform.engine.reach import STEP
from rlconform.engine.selection import all_cases
from rlconform.engine.session import Session, open_session
from rlconform.engine.team import Team
from rlconform.errors import BackendError, Deviation, NothingJudged, UsageError
from rlconform.findings import findings_in, known_faults
from rlconform.protocol import Unsupported
from rlconform.protocol.rehearsal import Rehearse
from rlconform.protocol.secrets import remember
from rlconform.reports.report import has_verdict
from rlconform.reports.schema import Entry, Finding, LaunchEntry, Report
from rlconform.scripts.capture import Capture
from rlconform.scripts.launches import Launch
from rlconform.testing import Backend
from rlconform.testing.options import Options

MOST_LAUNCHES, PATIENCE = 50, 2


class Sessions(ExitStack):
    """The stack's, and one for each module of the user's own whose shrunk job takes no step."""

    def __init__(self, stock: Session, scratch: Path, mirror: str) -> None:
        super().__init__()
        self.mirror = mirror
        self.stock, self.scratch, self.own = stock, scratch, dict[str, Session]()

    def of(self, job: Job, entry: LaunchEntry) -> Session:
        """Where its own trainer cannot be driven, verl's functions are still checked."""
        module = job.launch.module
        if (
            not job.own_module
            or "record" in job.rehearsed
            or job.trainer == "sft"
            or self.stock.client.options.backend == "reference"
        ):
            return self.stock
        try:
            if module not in self.own:
                self.own[module] = self.enter_context(
                    project_session(self.stock, job.launch, self.scratch, self.mirror)
                )
        except (NothingJudged, UsageError) as error:
            entry["skipped"].append(f"Its own trainer's steps: {error}")
        return self.own.get(module, self.stock)


def check(options: Options, script: Path, capture: Capture, scratch: Path, report: Report) -> None:
    """Fills in the report's `launches`, `findings` and `cases`."""
    found, gaps = list(of_the_script(script, capture)), report["not_judged"]
    if capture.status is None or capture.status < 0 or capture.status > 128:
        gaps.append(f"The script {capture.ending}, and may have had more to launch.")
    with closing(RehearsalClient(options, scratch)) as rehearser:
        rehearser.launch()
        with (
            open_session(options, start_oracles=False) as session,
            Sessions(session, scratch, capture.mirror) as sessions,
        ):
            session.oracle_client.launch()  # It imports its libraries during the first rehearsal.
            describe_backend(session, report)
            for number, launch in enumerate(capture.launches, start=1):
                entry = LaunchEntry(module=launch.module, arguments=launch.arguments, checked=False, skipped=[])
                report["launches"].append(entry)
                if number > MOST_LAUNCHES:
                    entry["skipped"].append(f"Only a script's first {MOST_LAUNCHES} launches are checked.")
                    gaps += entry["skipped"] if number == MOST_LAUNCHES + 1 else []
                    continue
                own: list[str] = []
                for finding in _check_launch(sessions, Backend(rehearser, options), launch, entry, own, report):
                    found.append(_allowing_for(capture, launch, finding) | {"launches": [number]})
                gaps += [f"Launch {number}, {launch.module}: {reason}" for reason in own[:1]]
    report["findings"], report["complete"] = _merged(found), True


def _check_launch(
    sessions: Sessions, rehearser: Backend, launch: Launch, entry: LaunchEntry, gaps: list[str], report: Report
) -> Iterator[Finding]:
    """`gaps` gets what was not looked at, and should have been."""
    keys = {*jobs.KEYS, *(key for fault in known_faults(report).values() for key in fault.trigger)}
    keys |= {key for case in all_cases(sessions.stock.scope) for key in case.settings}
    composed = None
    try:
        place: dict[str, Any] = {"folder": str(launch.folder), "environment": launch.environment}
        composed = rehearser.call(request := replace(launch.request(sorted(keys)), **place))
        remember(composed.get("secrets", []))
        if not composed.get("entrypoint"):
            entry["skipped"].append("All but its config: it is no PPO or SFT trainer that the adapter can start.")
            return
        rehearsal = Rehearse(
            module=request.module,
            arguments=request.arguments,
            file=request.file,
            answer=rehearser.options.answer,
            processes=launch.processes,
            **place,
        )
        job = Job(launch, composed, rehearser.call(rehearsal, patience=PATIENCE))
    except Deviation as deviation:
        entry["checked"] = True
        error = deviation.reason.removeprefix("it raised ")
        yield problem(True, f"{launch.module} does not take its command line", "The job fails at once.", error=error)
        return
    except (Unsupported, BackendError) as error:
        entry["skipped"].append(f"{'All but its config' if composed else 'All of it'}: {error}")
        if isinstance(error, BackendError) or composed or launch.looks_like_a_job:  # Otherwise it may prepare data.
            gaps.append(str(error))
        return
    gaps += [f"it does not start: {each['error']}" for each in job.rehearsed["setbacks"] if each["stage"] == "start"]
    entry |= {"checked": not gaps, "entrypoint": job.entrypoint, "devices": job.fact("devices") or 1}
    entry["skipped"] += job.rehearsed["skipped"]
    entry["data"] = job.rehearsed.get("data", {})
    if "episode" in job.rehearsed:
        entry["episode"] = job.rehearsed["episode"]
    results: list[Entry] = []
    of_the_cases = list(_of_the_cases(sessions.of(job, entry), job, entry, gaps, report, results))
    named = {case.get("raised_at") for case in results for finding in of_the_cases if case["id"] in finding["cases"]}
    setbacks = [each for each in job.rehearsed["setbacks"] if each["stage"] != "step" or each["place"] not in named]
    if job.fact("stepped") is False and not job.own_module and not any(each["certain"] for each in of_the_cases):
        causes = [each["error"] for each in job.rehearsed["setbacks"]] or job.rehearsed["skipped"]
        gaps.append(f"it takes no step here: {causes[-1] if causes else 'see its findings'}")
    yield from of_the_rehearsal(replace(job, rehearsed=job.rehearsed | {"setbacks": setbacks}))
    yield from of_the_cases
    try:
        yield from of_the_record(sessions.stock, job, entry, of_the_cases)
    except BackendError as error:
        gaps.append(f"The laws: {error}")


def _of_the_cases(
    session: Session, job: Job, entry: LaunchEntry, gaps: list[str], report: Report, results: list[Entry]
) -> Iterator[Finding]:
    describe_backend(session, of_the_job := Report(**report))
    faults, through_its_module = known_faults(of_the_job), "entrypoint" in of_the_job["backend"]
    session.client.options = replace(session.client.options, model=own_model(job))
    cases, sure = cases_of(job, all_cases(session.scope), faults.values(), through_its_module)
    runs: dict[str, frozenset[str]] = {}
    cases = run_cases(Team(session), cases, report | {"cases": results}, runs)
    sure |= {case.id for case in cases if case.rule.id == STEP and not job.own_module}
    gaps += [f"{case['id']}: {case['reason']}" for case in results if case["outcome"] == "error"]
    stuck = [f"{case['id']}: {case['reason']}" for case in results if case["rule"] == STEP]
    if not through_its_module:  # That may need the script's own keys, without which the cases run.
        gaps += stuck
    report["cases"] = list({case["id"]: case for case in [*report["cases"], *results]}.values())
    entry["cases"] = sum(map(has_verdict, results))
    unjudged = [case for case in results if not has_verdict(case) and case.get("cause") != "not-applicable"]
    entry["skipped"] += dict.fromkeys(f"{case['rule']}: {case['reason']}" for case in unjudged)
    for finding in findings_in(of_the_job | {"cases": results}, runs):
        fault = faults.get(finding.get("fault", ""))
        if fault is None or (fault.check and job.meets(fault)):
            certain = fault.check == "error" if fault else not sure.isdisjoint(finding["cases"])
            yield finding | {"certain": certain and (fault is not None or finding["level"] == "must")}


def _allowing_for(capture: Capture, launch: Launch, finding: Finding) -> Finding:
    """An empty value, or a count of 0, may come from a program or a file that the script went without."""
    sizes = (text for key, text in launch.given.items() if key.endswith(("per_node", "nnodes", "batch_size")))
    wanted, has_gaps = [*capture.unanswered, *capture.absent], "" in launch.given.values() or "0" in sizes
    if wanted and has_gaps and finding["certain"] and not finding["cases"]:
        return finding | {"certain": False, "level": "should", "when": f"it is so with the real {wanted[0]} too"}
    return finding


def _merged(findings: list[Finding]) -> list[Finding]:
    """Each once, with those that are certain first, and then those of the job before those of the stack."""
    by_title: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = by_title.setdefault((finding["title"], finding.get("error") or finding.get("effect", "")), finding)
        if first is not finding and "launches" in first:
            first["launches"] = sorted({*first["launches"], *finding["launches"]})
            first["certain"] |= finding["certain"]
    return sorted(by_title.values(), key=lambda finding: (not finding["certain"], bool(finding["cases"])))


def require_a_launch(script: Path, capture: Capture, name: str) -> None:
    if capture.launches:
        return
    why = f"it {capture.ending}" + (f" ({capture.errors})" if capture.errors else "")
    if b"\r\n" in script.read_bytes():
        why += ". It has Windows line endings, which bash misreads: save it with LF"
    elif wanted := [*capture.absent, *capture.unanswered]:
        why += f", and went without {', '.join(dict.fromkeys(wanted))}"
    advice = "Give it its variables with --env, and its arguments after its name."
    raise NothingJudged(f"{name} launched no Python program: {why}. {advice}")
