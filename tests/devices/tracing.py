"""Trace calibration's and budgets' PyTorch calls, and say which of them MPS could not take."""

import sys
import tempfile
from collections import defaultdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from unittest import mock

import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlx_assay.convert.api import plan_job
from mlx_assay.convert.calibrated import targets
from mlx_assay.convert.options import Options
from mlx_assay.quantize.admm import Spectrum
from mlx_assay.quantize.calibrate import quantize_model
from mlx_assay.quantize.calibration import matmuls
from mlx_assay.quantize.sensitivity import measure
from mlx_assay.reference.model import open_reference
from mlx_assay.upstream.torch_dispatch import TorchDispatchMode
from tests.devices.gpus import tensors_in


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.given_strided = set(), set(), set()
        self.largest = defaultdict(int)
        """The most elements of any tensor or view, by the line of ours that led to the call."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        frame = sys._getframe(1)
        while frame.f_back and not frame.f_globals["__name__"].startswith("mlx_assay."):
            frame = frame.f_back
        # All that `Spectrum.of` computes is on copies that it has moved to the CPU.
        if frame.f_code is not Spectrum.of.__code__:
            self.operations.add(func)
        if args and torch.is_tensor(args[0]) and not args[0].is_contiguous():
            self.given_strided.add(func)
        line = f"{frame.f_globals['__name__']}:{frame.f_lineno} {func}"
        for tensor in tensors_in(args, result):
            self.dtypes.add(tensor.dtype)
            self.largest[line] = max(self.largest[line], tensor.numel())
        return result


def traced(source, length):
    """Both methods on two windows, in float32 and with attention written out, as MPS runs them."""
    job = plan_job(source, None, Options(bits=4, group_size=32, method="calibrated"))
    reference = open_reference(job.checkpoint, device=torch.device("cpu"))
    windows = torch.randint(300, (2, length), generator=torch.Generator().manual_seed(0)).tolist()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(matmuls, "_product_dtype", lambda device: torch.float32),
        sdpa_kernel(SDPBackend.MATH),
        Trace() as trace,
    ):
        measure(reference, windows, targets(job), Path(folder, "budget"), lambda _: None)
        quantize_model(reference, windows, targets(job), Path(folder), lambda _: None)
    return trace


@cache
def _back_ends():
    """For each operation of the installed PyTorch, its dispatch keys."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def keys(entry):
        own = {key.strip() for listed in entry.get("dispatch") or () for key in listed.split(",")}
        return own | keys(entries[entry["structured_delegate"]]) if "structured_delegate" in entry else own

    return {name: keys(entry) for name, entry in entries.items()}


def lacks_mps(func):
    name, keys = func.__name__.removesuffix(".default"), _back_ends()
    if "CPU" in keys[name]:
        return "MPS" not in keys[name]
    # A composite passes the work on to its other forms, such as `median.dim` to `median.dim_values`.
    family = set().union(
        *(keys[other] for other in keys if other.partition(".")[0] == name.partition(".")[0])
    )
    return "CPU" in family and "MPS" not in family
