import os

import pytest
from helpers import ADAPTERS, run_cli


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments, **options: run_cli(*arguments, cwd=tmp_path, **options)


@pytest.fixture
def toy(cli):
    """Run `family.upgrade` on a backend that needs no library, and that misbehaves on gemma4 as `trouble` says."""

    def run(trouble="", *arguments):
        selection = () if {"--rule", "--case"} & set(arguments) else ("--rule", "family.upgrade")
        return cli("run", "--backend", ADAPTERS / "toy.py", *selection, *arguments, env={"TROUBLE": trouble})

    return run


KERNELS = {"flash_attn": "2.8.3", "fla": "0.4.0", "causal_conv1d": "1.5.0", "torch_npu": "2.14.0"}


@pytest.fixture
def gpu_host(tmp_path):
    """The variables of a host with kernels, devices and a driver. The test fails if any of those is reached."""
    host, reached = tmp_path / "host", tmp_path / "reached"
    for name, version in KERNELS.items():
        (host / name).mkdir(parents=True)
        (host / name / "__init__.py").write_text(f"open({str(reached)!r}, 'a').write('{name} ')")
        (about := host / f"{name}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (about / "top_level.txt").write_text(name)
    (host / "torch_npu-2.14.0.dist-info/entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")
    (host / "nvidia-smi").write_text(f"#!/bin/sh\necho nvidia-smi >> '{reached}'\n")
    (host / "nvidia-smi").chmod(0o755)
    yield {
        "PYTHONPATH": str(host),
        "PATH": f"{host}{os.pathsep}{os.environ['PATH']}",
        **{f"{kind}_VISIBLE_DEVICES": "6,7" for kind in ("CUDA", "ASCEND_RT", "ROCR", "HIP")},
        **{f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in ("CUDA", "ASCEND_RT")},
    }
    assert not reached.exists(), reached.read_text()
