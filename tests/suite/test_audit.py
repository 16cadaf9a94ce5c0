"""`audit` on what people already have: logs, files of metrics and dumps. Only the forward passes need torch.

`stored/dumps` has one batch of the reference on the Llama fixture, as the writers of NeMo-RL 7ea279abf, slime 624b824a8
and miles 31f1ca961 wrote it.
"""

import contextlib
import io
import json
import pickle
import pprint
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from helpers import REFERENCE_PYTHON, ROOT
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rlconform.auditing.faults import defaults
from rlconform.cli import main
from rlconform.testing.laws import LAWS

STORED, LLAMA = Path(__file__).with_name("stored"), ROOT / "fixtures/checkpoints/llama"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CONFIG = defaults()["0.9.1"] | {
    "data.train_batch_size": 8,
    "data.max_prompt_length": 64,
    "data.max_response_length": 32,
    "algorithm.adv_estimator": "grpo",
    f"{ROLLOUT}.n": 4,
    f"{ROLLOUT}.temperature": 1.0,
    "trainer.use_v1": False,
    f"{ACTOR}.ppo_mini_batch_size": 8,
    f"{ACTOR}.ppo_epochs": 1,
    f"{ACTOR}.loss_agg_mode": "token-mean",
    "trainer.wandb_api_key": "hunter2hunter2",
}
SOUND = {
    "actor/pg_loss": 0.1,
    "actor/ppo_kl": 0.0,
    "actor/pg_clipfrac": 0.0,
    "actor/kl_loss": 0.0,
    "actor/grad_norm": 0.3,
}
SOUND |= {"critic/advantages/mean": -0.1, "critic/advantages/max": 1.5, "critic/advantages/min": -1.5}
SOUND |= {"response_length/max": 32.0, "response_length/clip_ratio": 0.25, "critic/score/mean": 0.5}
BROKEN = {
    "law.finite": {"actor/pg_loss": float("nan")},
    "law.finite-gradient": {"actor/grad_norm": float("inf")},
    "law.first-ratio": {"actor/ppo_kl": 0.1},
    "law.first-loss": {"actor/pg_loss": 0.4},
    "law.advantage-bound": {"critic/advantages/min": -1.6},
    "law.first-kl": {"actor/kl_loss": 0.3},
    "law.cut-offs": {"response_length/max": 20.0},
}


def log(changes=None, at=2, config=None, steps=3, prefix="", number="{}"):
    nested = {}
    for key, value in (CONFIG | (config or {})).items():
        *sections, name = key.split(".")
        section = nested
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    lines = pprint.pformat(nested).splitlines()
    for step in range(1, steps + 1):
        metrics = SOUND | (changes or {} if step == at else {})
        lines.append(" - ".join([f"step:{step}", *(f"{key}:{number.format(value)}" for key, value in metrics.items())]))
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.fixture
def audit(tmp_path):
    return lambda content, *flags, name="run.log": audited(tmp_path, content, *flags, name=name)


def audited(folder, content, *flags, name="run.log"):
    """In this process, where a traceback fails the test."""
    path, report, out = content if isinstance(content, Path) else folder / name, folder / "report.json", io.StringIO()
    if not isinstance(content, Path):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    report.write_text("an earlier report")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        status = main(["audit", str(path), "--json", str(report), *map(str, flags)])
    return json.loads(report.read_text()) | {"status": status, "out": out.getvalue()}


def failed(report):
    return [case["rule"] for case in report["cases"] if case["outcome"] == "failed"]


def test_a_sound_log_passes_every_identity_and_is_told_how_to_get_more(audit):
    report = audit(log())
    assert (report["status"], report["findings"], set(report["runs"][0]["laws"])) == (0, [], set(BROKEN))
    assert "rlconform record -o" in report["out"]
    assert "not judged" in report["out"].splitlines()[-1]
    assert {id for id in LAWS if "settings.real_run" in LAWS[id].needs} == {*BROKEN, "law.sampled-tokens"}


@pytest.mark.parametrize("law", BROKEN)
def test_a_broken_identity_is_found_at_its_step(audit, law):
    step = 1 if law == "law.first-kl" else 2
    report = audit(log(BROKEN[law], step))
    assert (failed(report), report["findings"][0]["step"]) == ([law], step)
    assert report["status"] == (law in ("law.finite", "law.first-ratio", "law.first-kl"))  # Others may be on purpose.


def test_an_early_overflow_hides_no_later_loss_that_is_not_finite(audit):
    text = log(BROKEN["law.finite"], 3).replace("actor/grad_norm:0.3", "actor/grad_norm:nan")
    assert [(finding["step"], finding["certain"]) for finding in audit(text)["findings"]] == [(3, True), (1, False)]


def test_what_a_config_allows_is_no_fault(audit):
    several_updates = audit(log({"actor/ppo_kl": 0.1, "actor/pg_loss": 0.4}, config={f"{ACTOR}.ppo_epochs": 2}))
    assert (several_updates["status"], failed(several_updates)) == (0, [])
    assert not failed(audit(log(BROKEN["law.advantage-bound"]), "--own", "advantage"))


def test_known_faults_are_named_by_their_sign_or_by_the_config(audit):
    config = {"trainer.use_v1": True, f"{ACTOR}.clip_ratio": 0.3}
    shown, met = audit(log(BROKEN["law.cut-offs"], config=config))["findings"]
    assert (shown["fault"], shown["step"]) == ("v1_takes_the_longest_row_for_the_limit", 2)
    assert (met["fault"], met["certain"]) == ("clip_ratio_alone_does_nothing", False)


RAY = "\x1b[36m(TaskRunner pid=71, ip=10.0.0.2)\x1b[0m "
FORMS = {
    "ray": lambda changes: log(changes, prefix=RAY).replace("\n", "\n(Worker pid=72)   'n': 9,\n"),
    "split by ray": lambda changes: (
        log(changes, prefix=RAY).replace("'rollout': ", f"'rollout'\n{RAY}: ").replace("'n': ", f"'n': \n{RAY}")
    ),
    "trailing spaces": lambda changes: log(changes).replace("\n", "  \n"),
    "times": lambda changes: log(changes, prefix="2026-01-02T10:00:00 "),
    "numpy": lambda changes: log(changes, number="np.float64({})"),
    "three decimals": lambda changes: log(changes, number="{:.3f}"),
    "windows": lambda changes: log(changes).replace("\n", "\r\n").encode("utf-16"),
    "progress": lambda changes: log(changes).replace("step:", "Training: 3%|\rTraining: 4%|step:"),
    "cut off": lambda changes: log(changes)[:-50],
    "lost lines": lambda changes: "".join(line for line in log(changes).splitlines(True) if not line.endswith("}},\n")),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_people_save_it_reads_like_a_clean_one(audit, form):
    report = audit(FORMS[form](BROKEN["law.advantage-bound"]))
    assert (failed(report), set(report["runs"][0]["laws"])) == (["law.advantage-bound"], set(BROKEN))
    assert report["runs"][0]["stack"] == "verl with the config of 0.9.1"


def test_each_run_of_a_file_is_judged_by_its_own_config(audit):
    wide = BROKEN["law.advantage-bound"]
    report = audit(log(wide, config={f"{ROLLOUT}.n": 8}) + log(wide) + log(steps=0))
    assert [run["steps"] for run in report["runs"]] == [[1, 3], [1, 3], []]
    assert [finding["run"] for finding in report["findings"]] == ["run 2"]


def test_a_file_of_metrics_takes_its_settings_from_flags(audit):
    lines = "".join(json.dumps({"step": n, "data": SOUND | BROKEN["law.advantage-bound"]}) + "\n" for n in (1, 2))
    assert "--set estimator=" in audit(lines, name="metrics.jsonl")["out"]
    assert failed(audit(lines, "--set=estimator=grpo", "--set=group_size=4", name="m.jsonl")) == ["law.advantage-bound"]


def test_memory_does_not_follow_the_size_of_a_log(audit, tmp_path):
    def peak(steps):
        (tmp_path / "long.log").write_text(log(BROKEN["law.first-ratio"], steps - 1, steps=steps))
        tracemalloc.start()
        report = audit(tmp_path / "long.log")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report["findings"][0]["step"] == steps - 1
        return used

    assert peak(6000) < 1.3 * peak(3000)


@pytest.mark.parametrize(
    ("content", "flags", "said"),
    [
        ("Traceback\n", [], "has no step of a run"),
        (b"\x1f\x8b\x08\x00\x00\x00", [], "unpack it"),
        (Path("absent"), [], "No such file"),
        (log(), ["--set=temprature=1"], "temperature"),
        (log(), ["--set=temperature=hot"], "should be a number"),
        (log(), ["--beside", STORED / "dumps/slime"], "which a log lacks"),
    ],
    ids=range(6),
)
def test_anything_else_gets_a_message(audit, content, flags, said):
    report = audit(content, *flags)
    assert (report["status"], report["complete"], said in report["out"]) == (2, False, True), report["out"]


@pytest.mark.parametrize(
    ("stack", "temperature", "sides"), [("nemo-rl", 0.7, []), ("slime", 0.7, []), ("miles", 1, None)]
)
def test_a_dump_is_held_to_a_forward_pass(audit, stack, temperature, sides):
    flags = ["--model", LLAMA, "--python", REFERENCE_PYTHON, f"--set=temperature={temperature}"]
    report = audit(STORED / "dumps" / stack, *flags)
    assert report["runs"][0]["rows"] == 12
    if sides is None:  # It was sampled at 0.7.
        assert (report["status"], "Are those the job's?" in report["out"].splitlines()[-1]) == (125, True)
    else:
        assert report["status"] == 0
        assert {"law.old-policy", "law.sampler-log-probs", "law.sampled-tokens"} <= set(report["runs"][0]["laws"])


def test_a_forward_pass_that_was_asked_for_and_not_made_is_no_pass(audit):
    report = audit(STORED / "dumps/slime", "--model", LLAMA)
    assert (report["status"], "--set temperature=" in report["out"].splitlines()[-1]) == (125, True)


def test_no_code_in_a_dump_runs(audit, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    with zipfile.ZipFile(tmp_path / "0.pt", "w") as archive:
        archive.writestr("0/data.pkl", pickle.dumps({"samples": [Payload()]}))
    assert (audit(tmp_path / "0.pt")["status"], (tmp_path / "ran").exists()) == (2, False)


KINDS = {
    "run.log": lambda: log(prefix=RAY).encode(),
    "metrics.jsonl": lambda: "".join(json.dumps({"step": n, "data": SOUND}) + "\n" for n in (1, 2)).encode(),
    "train_data_step1.jsonl": (STORED / "dumps/nemo-rl/train_data_step1.jsonl").read_bytes,
    "0.pt": (STORED / "dumps/slime/train_data/0.pt").read_bytes,
    "0_0.pt": (STORED / "dumps/miles/train_data/0_0.pt").read_bytes,
    "record.json": (STORED / "record-on-cpu.json").read_bytes,
}
EDITS = st.tuples(
    st.floats(0, 1), st.integers(0, 40), st.sampled_from([b"", b"-", b"9e999", b"0", b"\xff", b"[", b"\n"])
)


@pytest.mark.parametrize("name", KINDS)
@settings(derandomize=True, database=None, deadline=None, max_examples=30, phases=[Phase.generate])
@given(edits=st.lists(EDITS, max_size=3), kept=st.just(1) | st.floats(0, 1))
def test_a_file_that_is_cut_or_garbled_gets_a_result_or_a_message(tmp_path_factory, name, edits, kept):
    data, folder = KINDS[name](), tmp_path_factory.mktemp("garbled")
    for share, length, other in edits:
        data = data[: (place := int(share * len(data)))] + other + data[place + length % 41 // 10 :]
    report = audited(folder, data[: int(kept * len(data))], "--html", folder / "page.html", name=name)
    assert report["status"] in (0, 1, 2, 125)
    assert report["complete"] or report["out"].startswith("rlconform: ")


def test_a_kl_that_is_a_sum_is_not_counted_as_judged(audit):
    report = audit(log(BROKEN["law.first-kl"], 1, config={f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum"}))
    assert "law.first-kl" not in report["runs"][0]["laws"]
