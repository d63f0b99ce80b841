"""A PyTorch GPU that spoils one operation gives the CPU's result, and a notice."""

from unittest import mock

import pytest
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.convert import convert
from mlx_assay.devices import torch_gpu as devices
from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.devices.trust import DeviceFault, problem_with
from mlx_assay.disk import cache_folder
from mlx_assay.quantize import self_check
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.upstream.torch_dispatch import TorchDispatchMode
from mlx_assay.verify import verify
from tests import tiny
from tests.devices.gpus import FAULTS, GPU, error, wrong, zeros

CALIBRATED = {
    "bits": 4,
    "method": "calibrated",
    "rules": ["*k_proj=float", "*v_proj=float", "*up_proj=float"],
}
BUDGET = {"bpw": 4.5}


@pytest.fixture(scope="module", autouse=True)
def few_calls():
    """The stand-in sees every call, and GPTQ's calls grow with its blocks of rows."""
    with mock.patch("mlx_assay.quantize.calibration.effort.Effort.row_blocks", (1 / 4, 1)):
        yield


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("The ferry leaves at 7:45, unless fog closes the harbour. Who checks the tide? " * 2)
    return path


@pytest.fixture(scope="module")
def on_cpu(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    return [
        convert(source, folder / str(n), calibration=text, **options).files
        for n, options in enumerate((CALIBRATED, BUDGET))
    ]


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("folder"), bits=8).folder


@pytest.fixture
def unchecked(monkeypatch):
    """For a fault that no small input shows."""
    monkeypatch.setattr(self_check, "_rehearse", lambda device: None)


def test_a_sound_gpu_is_used_with_no_notice(source, text, on_cpu, torch_gpu, tmp_path, capsys):
    assert problem_with(self_check.calibration_check(GPU)) == ""
    before = torch_gpu.calls
    assert convert(source, tmp_path / "out", calibration=text, **CALIBRATED).files == on_cpu[0]
    assert torch_gpu.calls > before + 1000 and "on the CPU" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("operation", "fault"), [("linalg_solve_triangular", zeros), ("index_select", wrong), ("median", error)]
)
def test_calibration_leaves_a_gpu_that_fails_its_self_check(
    operation, fault, source, text, on_cpu, torch_gpu, tmp_path, capsys
):
    torch_gpu.spoil(operation, fault)
    assert convert(source, tmp_path / "out", calibration=text, **CALIBRATED).files == on_cpu[0]
    notices = capsys.readouterr().err
    assert notices.count("calibration runs on the CPU") == 1
    assert ("not implemented" if fault is error else operation) in notices


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_real_work_has_it_redone(
    fault, source, text, on_cpu, unchecked, torch_gpu, tmp_path, capsys, restart
):
    # Late, when some weights are on disk already.
    torch_gpu.spoil("linalg_cholesky_ex", fault, when=lambda result: result.shape[-1] == 128)
    assert convert(source, tmp_path / "out", calibration=text, **CALIBRATED).files == on_cpu[0]
    assert torch_gpu.spoiled and "on the CPU" in capsys.readouterr().err
    restart()
    assert bool(problem_with(self_check.calibration_check(GPU))) == (fault is not error)


def test_what_an_abandoned_gpu_kept_is_not_used(source, text, on_cpu, unchecked, torch_gpu, tmp_path):
    def spoil_then_stop(values):
        if list(tmp_path.rglob("*q_proj*.npy")):
            raise RuntimeError("MPS backend out of memory")
        # Far within the tolerance, but enough to change the codes.
        return values * (1 + 4e-4 * torch.linspace(-1, 1, values.shape[-1]))

    torch_gpu.spoil("bmm", spoil_then_stop)
    assert convert(source, tmp_path / "out", calibration=text, **CALIBRATED).files == on_cpu[0]


def test_a_budget_is_measured_again_after_a_wrong_product(
    source, text, on_cpu, unchecked, torch_gpu, tmp_path, capsys
):
    torch_gpu.spoil("mm", zeros, when=lambda result: result.shape[-1] == tiny.SIZES["vocab_size"])
    assert convert(source, tmp_path / "out", calibration=text, **BUDGET).files == on_cpu[1]
    assert "PyTorch's mm is off" in capsys.readouterr().err


def test_a_gpu_may_order_ties_in_its_own_way():
    class Reversing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            is_ours = func is torch.ops.aten.topk.default and args[0] is values
            return tuple(part.flip(0) for part in result) if is_ours else result

    with Reversing(), spot_checks(GPU):
        for values, ordered in ((torch.tensor([1.0, 5, 5]), True), (torch.arange(9.0), False)):
            values.topk(2, sorted=ordered)
        values = torch.arange(99.0)
        with pytest.raises(DeviceFault, match="topk"):
            values.topk(2)


def test_a_tensor_past_32_bit_indices_keeps_off_mps(unchecked, torch_gpu, capsys):
    def device_for(*shape):
        target = Target("weight", LazyTensor(shape, None, None), None, torch.float32)
        return self_check.on_calibration_device(lambda device: device, [target])

    assert device_for(152_064, 8192) == device_for(8192, 29_568) == device_for(8, 4096, 14_336) == GPU
    assert device_for(256_000, 12_288) == device_for(128, 1536, 4096) == devices.CPU
    assert "too many for MPS" in capsys.readouterr().err


@pytest.mark.parametrize("fault", FAULTS)
def test_the_reference_leaves_a_gpu_that_fails_its_self_check(fault, torch_gpu, capsys):
    torch_gpu.spoil("silu", fault)
    assert devices.trusted_device(0) == devices.CPU
    assert "the PyTorch reference runs on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("fault", [zeros, error])
def test_verify_does_not_blame_a_folder_for_the_gpu(fault, folder, torch_gpu, capsys):
    torch_gpu.spoil("silu", fault, when=lambda result: result.shape[-1] == 128)
    assert verify(folder).passed
    assert torch_gpu.spoiled and "the CPU does not confirm" in capsys.readouterr().err
    entries = [entry.name for entry in cache_folder("reference").iterdir()]
    assert entries and not [name for name in entries if name.startswith("gpu-")]


def test_a_failure_that_the_cpu_confirms_stands(folder, torch_gpu, capsys):
    assert not verify(folder, max_kl=1e-9).passed
    notices = capsys.readouterr().err
    assert "repeated on the CPU" in notices and "does not confirm" not in notices
