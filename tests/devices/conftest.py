import sys

import mlx.core as mx
import pytest
import torch

import mlx_assay.verify.api  # noqa: F401  (so that every module that asks for the GPU is loaded)
from mlx_assay.devices import torch_gpu as real
from mlx_assay.devices import trust
from tests import tiny
from tests.devices import gpus

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source"), dtype=torch.bfloat16, **SMALL)


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(trust.DEVICE_VARIABLE, raising=False)
    trust.forget_outcomes()
    yield
    trust.forget_outcomes()


@pytest.fixture
def restart():
    """What a new process would have forgotten."""
    return lambda: (trust._problems.clear(), trust._told.clear())


@pytest.fixture
def torch_gpu(monkeypatch):
    offered = real.offered_gpu
    for name, module in list(sys.modules.items()):
        if name.startswith("mlx_assay.") and vars(module).get("offered_gpu") is offered:
            monkeypatch.setattr(module, "offered_gpu", lambda: gpus.GPU if trust.gpu_allowed() else None)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M9")
    monkeypatch.setattr(torch, "load", gpus.loading_to_gpu(torch.load))
    with gpus.TorchGpu() as gpu:
        yield gpu


@pytest.fixture
def metal(monkeypatch):
    # The stand-in would run `g++` for each compiled function.
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    mx.disable_compile()
    yield gpus.MetalGpu(monkeypatch)
    mx.enable_compile()
