import json
import sys
import threading

import huggingface_hub
import pytest

from mlx_assay import doctor
from tests import tiny
from tests.devices.gpus import zeros
from tests.hub import USER, WRITE_TOKEN


@pytest.fixture
def no_job(monkeypatch):
    monkeypatch.setattr(doctor, "_convert_and_verify", lambda: "")


def report(*flags):
    result = tiny.run("doctor", "--json", *flags)
    assert WRITE_TOKEN not in result.output
    return json.loads(result.stdout), result.exit_code


def test_it_describes_a_machine_that_can_do_the_main_job(hub, tmp_path):
    result = tiny.run("doctor")
    assert result.exit_code == 0, result.output
    for words in (
        "torch",
        "Memory",
        "Free disk",
        "Open files",
        f"logged in as {USER}",
        "C kernels",
        "verified",
    ):
        assert words in result.stdout
    assert WRITE_TOKEN not in result.output and str(tmp_path) not in result.output


def test_a_broken_library_is_named_and_fails_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_assay.devices.torch_gpu", None)
    found, status = report()
    assert (status, found["ok"], found["devices"]["mlx"]) == (1, False, "CPU")
    assert "torch_gpu" in found["problem"] and found["checks"][-1]["status"] == "error"


def test_each_self_check_is_listed_and_a_failed_one_is_no_failure(metal, no_job):
    metal.spoil("quantize", zeros, when=lambda weights, group, bits, mode=None: bits == 8 and mode)
    found, status = report()
    failed = [check["work"] for check in found["checks"] if check["status"] not in ("passed", "skipped")]
    assert (status, failed) == (0, ["rounding bfloat16 to 8/64"]) and len(found["checks"]) > 10
    assert found["devices"]["mlx"] == "MLX's Metal GPU, Apple M9"


def test_recheck_forgets_a_failure(torch_gpu, no_job, monkeypatch):
    monkeypatch.setattr("mlx_assay.quantize.self_check._rehearse", lambda device: None)
    torch_gpu.spoil("silu", zeros)
    report()
    torch_gpu.spoil(None, None)
    assert [report(*flags)[0]["checks"][1]["status"] for flags in ((), ("--recheck",))] == [
        "failed",
        "passed",
    ]


def test_a_refused_token_is_not_shown(hub, no_job, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mistyped")
    found, status = report()
    assert "refuses the token" in found["hub"] and "mistyped" not in json.dumps(found) and status == 0


def test_a_silent_hub_does_not_hold_it_up(hub, no_job, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(doctor, "HUB_SECONDS", 0.05)
    monkeypatch.setattr(huggingface_hub.HfApi, "whoami", lambda api: release.wait(30))
    assert "no answer" in report()[0]["hub"]
    release.set()
