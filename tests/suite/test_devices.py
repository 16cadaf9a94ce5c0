"""The accelerator gates and `doctor`, on the simulated device and in a stand-in for a vendor's image."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ADAPTERS, REFERENCE_PYTHON, ROOT

from rlconform.devices import machine

ON_A_DEVICE = ("--backend", ADAPTERS / "on_a_device.py")
WITH_A_CONVOLUTION = "update.log-probs/v1/qwen3_5_moe/image/vanilla/seq-mean-token-sum/pairs/padded"


def program(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)


def distribution(folder, name, version):
    (about := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


@pytest.fixture
def image(tmp_path):
    """An interpreter, `npu-smi`, CANN 8.5.0, and a torch-npu that loads only with the image's variables."""
    root = tmp_path / "image"
    program(root / "bin/python", f'exec "{REFERENCE_PYTHON}" "$@"')
    program(root / "bin/npu-smi", "echo '| npu-smi 25.2.0     Version: 25.2.0 |'")
    (version_file := root / f"cann/{platform.machine()}-linux/ascend_toolkit_install.info").parent.mkdir(parents=True)
    version_file.write_text("package_name=Ascend-cann-toolkit\nversion=8.5.0\ninnerversion=V100R001C25\n")
    distribution(root / "site", "torch_npu", "2.9.0")
    shutil.copy(ROOT / "tests/vendor/torch_npu.py", root / "site")
    env = {
        "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(root / "site"),
        "ASCEND_HOME_PATH": str(root / "cann"),
        "NPUS_PRESENT": "2",
        **dict.fromkeys(("ATB_HOME_PATH", "HCCL_CONNECT_TIMEOUT", "NCCL_DEBUG", "CUDA_HOME"), "set"),
        "VERL_LOGGING_LEVEL": "WARN",
    }
    target = ("--python", root / "bin/python", "--device", "npu")
    return SimpleNamespace(root=root, env=env, version_file=version_file, target=target)


def gate(image, *arguments, pip_status=0, **env):
    """pip only prints what it is asked for."""
    (image.root / "site/pip.py").write_text(f"import sys\nprint('pip', *sys.argv[1:])\nsys.exit({pip_status})")
    command = [sys.executable, ROOT / "tools/device_gate.py", "npu", *arguments]
    return subprocess.run(command, env=os.environ | image.env | env, capture_output=True, text=True, check=False)


def test_through_tox_the_images_variables_arrive_and_its_own_interpreter_is_judged(image, tmp_path):
    selection = ["--rule=device.kernels", "--rule=loss.kl", f"--case={WITH_A_CONVOLUTION}"]
    tox = [sys.executable, "-m", "tox", "run", "-e", "conformance-npu", "--workdir", tmp_path / "tox"]
    command = [*tox, "--", "python", *selection, "--json", tmp_path / "report.json"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | image.env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["strict"], report["backend"]["default_precision"]) == (True, {"matmul": "full", "conv": "reduced"})
    used = {(case["rule"], *case["devices"], case["precision"]["conv"]) for case in report["cases"]}
    assert used == {
        ("loss.kl", "npu:0", "full"),
        ("update.log-probs", "npu:0", "full"),
        ("device.kernels", "npu:0", "reduced"),
    }


@pytest.mark.parametrize(
    ("cann", "said"),
    [
        ("8.3.RC1", r"pip .* torch-npu==2\.8\.0 torch==2\.8\.0(\+cpu)? torchvision==0\.23\.0"),
        ("8.5.1", r"pip .* torch-npu==2\.9\.0 torch==2\.9\.0(\+cpu)? torchvision==0\.24\.0"),
        ("9.0.0", r"pip .* torch-npu==2\.9\.0\.post2 torch==2\.9\.0\b"),
        ("9.2.0", r"pip .* torch-npu==2\.14\.0 torch==2\.14\.0\+cpu torchvision==0\.29\.0\+cpu"),
        ("8.2.RC1", r"^No torch-npu .* CANN 8\.2\.RC1\. Install one of CANN 8\.3, 8\.5"),
    ],
)
def test_the_gate_picks_the_torch_npu_for_the_installed_cann(image, cann, said):
    if machine.torch_npu_for(cann) and not machine.npu_requirements(cann):
        said = "wheels up to Python"
    image.version_file.write_text(f"version={cann}\n")
    done = gate(image, pip_status=1)
    assert done.returncode == 1
    assert re.search(said, done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("trouble", "flags", "status", "said"),
    [
        ("", ["--rule=loss.kl"], 0, "Conforms"),
        ("unsupported", ["--rule=loss.kl"], 125, "Nothing was judged"),
        ("unsupported", ["--rule=loss.kl", "--rule=family.upgrade"], 1, "Deviates"),
        ("unsupported", ["--rule=loss.kl", "--rule=family.upgrade", "--no-strict"], 1, "no `loss` case was judged"),
        ("host", ["--rule=loss.kl"], 1, "no `loss` case was judged with its tensors there"),
        ("", ["--rule=family.upgrade"], 1, "no case of advantage, loss, update was selected"),
    ],
)
def test_the_gate_is_green_only_if_numbers_were_judged_on_the_device(image, trouble, flags, status, said):
    done = gate(image, image.root / "bin/python", *ON_A_DEVICE, *flags, TROUBLE=trouble)
    assert done.returncode == status, done.stdout + done.stderr
    assert said in done.stdout + done.stderr
    assert "torch" not in done.stdout.splitlines()[0]


@pytest.mark.parametrize(("device", "word"), [("cuda", "NVIDIA"), ("npu", "CANN")])
def test_without_its_hardware_a_gate_fails_before_it_installs_anything(tmp_path, device, word):
    command = [sys.executable, ROOT / "tools/device_gate.py", device]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert word in done.stderr


def test_an_absent_device_judges_nothing(toy):
    run = toy("", "--device", "npu")
    assert (run.status, run.err.count("\n")) == (125, 1)


def test_only_the_kernel_cases_see_the_kernels_and_the_oracles_never(cli, image):
    (image.root / "site/fla.py").write_text("raise SystemExit('fla was imported')")
    distribution(image.root / "site", "fla_core", "0.4.0")
    selection = ["--rule=loss.logits", "--rule=device.cross-entropy", f"--case={WITH_A_CONVOLUTION}"]
    run = cli("run", *image.target, *ON_A_DEVICE, *selection, env=image.env)
    assert {(case["rule"], case["outcome"]) for case in run.cases.values()} == {
        ("loss.logits", "passed"),
        ("update.log-probs", "passed"),
        ("device.cross-entropy", "failed"),
    }
    assert "fla-core 0.4.0" in run.out


def test_with_two_devices_each_rank_takes_one_over_hccl(cli, image, tmp_path):
    env = image.env | {"NPUS_PRESENT": "8", "RANKS_FILE": str(tmp_path / "ranks")}
    run = cli("run", *image.target, *ON_A_DEVICE, "--rule=update.ranks", "--skip=*/v0/*", env=env | visible("4,6,7"))
    assert list(run.cases) == ["update.ranks/sft/sft/llama/token-mean"]
    assert sorted((tmp_path / "ranks").read_text().splitlines()) == ["0 4 cpu:gloo,npu:hccl", "1 6 cpu:gloo,npu:hccl"]

    run = cli("run", *image.target, "--case", *run.cases, env=env | visible("4"))
    assert [case["cause"] for case in run.cases.values()] == ["environment"]


def test_on_sim_a_backend_that_turns_tf32_on_is_caught_and_the_report_says_so(cli):
    target = ["--python", REFERENCE_PYTHON, "--device", "sim", *ON_A_DEVICE, "--case", WITH_A_CONVOLUTION]
    assert cli("run", *target).status == 0
    run = cli("run", *target, env={"TROUBLE": "tf32"})
    assert run.status == 1
    assert "TF32 or HF32 was on for convolutions" in run.out


def test_an_adapter_from_before_a_field_is_not_blamed_for_it(cli, tmp_path):
    (tmp_path / "old.py").write_text(
        "from rlconform.backends import Adapter\n"
        "class Old(Adapter):\n"
        "    def place(self, entrypoint, model, host):\n"
        "        return {'device': host, 'resources': None}\n"
    )
    run = cli("run", "--backend", "old.py", "--rule=device.choice", "--rule=device.unordered-npus")
    assert (run.status, {case.get("cause") for case in run.cases.values()}) == (0, {None, "not-adapted"})


def test_a_device_that_cannot_launch_a_kernel_judges_nothing(cli, image):
    run = cli("run", *image.target, "--rule=loss.kl", env=image.env | {"NPU_LACKS": "kernels"})
    assert (run.status, run.cases, "cannot compute" in run.err) == (125, {}, True)


@pytest.mark.parametrize("trouble", ["bad index", "swallowed bad index"])
def test_a_kernel_that_loses_the_device_costs_one_case(cli, trouble):
    target = ["--python", REFERENCE_PYTHON, "--device", "sim", *ON_A_DEVICE, "--rule=loss.kl"]
    cases = cli("run", *target, env={"TROUBLE": trouble}).cases
    assert len(cases) > 5
    failing = {(case["params"]["name"], case["observed"]) for case in cases.values() if case["outcome"] != "passed"}
    assert failing == {("k1", "raised DeviceFault")}


def test_sim_loses_its_context_on_a_bad_index_and_takes_float32_for_float64():
    code = """
import pytest, torch
from rlconform.devices import simulated
simulated.install()
with pytest.warns(match="float64"):
    assert torch.ones(2, device="sim").double().dtype == torch.float32
with pytest.raises(IndexError):  # The host checks this one.
    torch.arange(2, device="sim")[2]
with pytest.raises(RuntimeError, match="device-side assert"):
    torch.zeros(2, device="sim").index_add_(0, torch.tensor([-1]).to("sim"), torch.ones(1, device="sim"))
with pytest.raises(RuntimeError, match="device-side assert"):
    torch.ones(1, device="sim")
"""
    subprocess.run([REFERENCE_PYTHON, "-c", code], check=True)


def test_on_a_device_the_stack_sees_no_variable_of_ray_and_fused_kernels_only_in_their_cases(cli, image):
    env = image.env | {"TROUBLE": "looks", "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}
    run = cli("run", *image.target, *ON_A_DEVICE, "--rule=loss.logits", "--rule=device.cross-entropy", env=env)
    assert {(case["rule"], case["reason"]) for case in run.cases.values()} == {
        ("loss.logits", "it sees []"),
        ("device.cross-entropy", "it sees ['the Hub', 'npu_cross_entropy_loss']"),
    }


@pytest.mark.parametrize(("trouble", "cause"), [("", None), ("grouped_mm", "environment")])
def test_without_grouped_mm_the_reference_trains_an_moe_and_no_stack_is_blamed(cli, image, trouble, cause):
    env = image.env | {"NPU_LACKS": "grouped_mm", "TROUBLE": trouble}
    (case,) = cli("run", *image.target, *ON_A_DEVICE, "--case", WITH_A_CONVOLUTION, env=env).cases.values()
    assert (case["outcome"], case.get("cause")) == ("unsupported" if cause else "passed", cause)


def test_a_python_without_a_wheel_of_torch_npu_is_named(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    assert (machine.npu_requirements("8.3.RC1"), "2.10.0.post2" in machine.torch_npu_for("9.0.0")) == ([], True)
    assert "wheels up to Python 3.11" in machine.advice_for_cann("8.3.RC1")


def visible(ids):
    return {"ASCEND_RT_VISIBLE_DEVICES": ids}


@pytest.mark.parametrize(
    ("device", "ids", "taken"),
    [("cuda", "1,0", ["1", "0"]), ("npu", "1,0", []), ("npu", "0,0", []), ("cuda", "3,4,0", ["3"]), ("npu", "", [])],
)
def test_a_runtime_drops_ids_without_a_word(device, ids, taken):
    assert machine.usable(device, ids, present=4) == taken


def test_the_doctor_describes_a_sound_image(cli, image):
    run = cli("doctor", *image.target, "--backend", ADAPTERS / "toy.py", env=image.env | visible("0,1,2"))
    assert (run.status, "No step of the v0 or v1 or sft trainer was seen" in run.err) == (125, True)
    for pattern in (
        r"driver +25\.2\.0",
        r"CANN +8\.5\.0, which fits torch-npu 2\.9\.0",
        r"devices +2 × Stand-in 910",
        r"warning +ASCEND_RT_VISIBLE_DEVICES=0,1,2 names more devices than the 2",
        r"product +off the CPU's by \de-0[78]\n",
        r"convolution +off the CPU's by \de-0[78], and by \de-04 at the device's default precision",
        r"family +[1-9] of \d rules",
        r"config +0 of \d+ rules tried can be judged\n +\d+ not-adapted +the adapter has no `wire` operation",
    ):
        assert re.search(pattern, run.out), run.out


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (visible("1,0"), "not ascending. Sort it."),
        (visible("5"), "'5' may name none that exists"),
        ({"NPUS_PRESENT": "0"}, "driver 25.2.0 lists a device, and CANN 8.5.0 cannot open it"),
        ({"NPUS_PRESENT": "0", "PATH": os.environ["PATH"]}, "this machine lacks an Ascend NPU"),
        ({"NPU_LACKS": "kernels"}, "cannot compute on the Stand-in 910 (the binary of this operator was not found)"),
        ({"PYTHONPATH": ""}, "For CANN 8.5.0, install torch-npu==2.9.0 torch==2.9.0"),
    ],
)
def test_the_doctor_names_the_fix_for_an_npu(cli, image, change, said):
    run = cli("doctor", *image.target, env=image.env | change)
    assert (run.status, run.err.count("\n")) == (125, 1)
    assert said in run.err


@pytest.mark.parametrize(
    ("driver_runs", "torch_needs", "said"),
    [
        ("12.2", "13.0", "the GPU is there, and its driver is too old: 535.104 runs CUDA up to 12.2"),
        (None, "13.0", "this machine lacks an NVIDIA GPU"),
        ("12.2", None, "built without CUDA"),
    ],
)
def test_the_doctor_tells_an_old_driver_from_an_absent_gpu(cli, tmp_path, driver_runs, torch_needs, said):
    answers = f'[ "$1" ] && echo 535.104 || echo "| Driver Version: 535.104   CUDA Version: {driver_runs} |"'
    program(tmp_path / "host/nvidia-smi", answers if driver_runs else "echo No devices were found; exit 6")
    (tmp_path / "host/torch.py").write_text(
        "from types import SimpleNamespace as Names\n"
        f"__version__, version, cuda = '2.14.1', Names(cuda={torch_needs!r}), Names(is_available=lambda: False)\n"
    )
    run = cli("doctor", "--device", "cuda", env=dict.fromkeys(("PATH", "PYTHONPATH"), str(tmp_path / "host")))
    assert run.status == 125
    assert said in run.err


def test_the_doctor_passes_a_stack_that_takes_a_step(cli):
    run = cli("doctor", "--python", REFERENCE_PYTHON)
    assert (run.status, "It can be judged." in run.out) == (0, True), run.err


def test_the_doctor_says_when_the_stack_does_not_start_or_nothing_can_be_judged(cli, tmp_path):
    run = cli("doctor", "--backend", ADAPTERS / "toy.py", env={"TROUBLE": "start"})
    assert (run.status, "no_such_stack" in run.err, "python" in run.out) == (125, True, True)
    (tmp_path / "empty.py").write_text("from rlconform.backends import Adapter\nclass Empty(Adapter):\n    pass\n")
    assert cli("doctor", "--backend", "empty.py").status == 125


def test_the_simulated_run_of_the_cpu_gate_keeps_the_callers_reports(tmp_path):
    tox = [sys.executable, "-m", "tox", "config", "-e", "conformance-cpu", "-k", "commands", "--workdir", tmp_path]
    commands = subprocess.check_output([*tox, "--", "--junit", "mine.xml"], cwd=ROOT, text=True).splitlines()[-2:]
    first, second = (re.findall(r"--junit (\S+)", command)[-1] for command in commands)
    assert (first, second.endswith("sim.xml")) == ("mine.xml", True)
