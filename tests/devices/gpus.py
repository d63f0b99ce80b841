"""Stand-ins for PyTorch's GPU and MLX's. The CPU computes, and a chosen operation can be spoiled."""

from contextlib import contextmanager

import mlx.core as mx
import torch

from mlx_assay.upstream.torch_dispatch import TorchDispatchMode, operation_name, tree_map

GPU = torch.device("cpu", 0)
"""Not equal to the plain CPU. A tensor forgets the index, so its storage gets a mark."""


def zeros(values):
    return values * 0


def wrong(values):
    return values * 1.5


def error(values):
    raise RuntimeError("The operator is not implemented for this device.")


FAULTS = [zeros, wrong, error]


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


class TorchGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.spoiled, self._operation = 0, 0, None

    def spoil(self, operation, fault, when=lambda result: True):
        self._operation, self._fault, self._when = operation, fault, when

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        if kwargs.get("device") is not None:
            on_gpu = kwargs["device"] == GPU
        else:
            on_gpu = any(hasattr(each.untyped_storage(), "on_gpu") for each in tensors_in(args))
        if on_gpu and (outputs := tensors_in(result)):
            self.calls += 1
            for output in outputs:
                output.untyped_storage().on_gpu = True
            if self._operation and operation_name(func) == self._operation and self._when(outputs[0]):
                self.spoiled += 1
                outputs[0].detach().copy_(self._fault(outputs[0].detach()))
        return result


def loading_to_gpu(load):
    def wrapped(path, device=None, **options):
        if device != GPU:
            return load(path, device, **options)
        return tree_map(lambda x: x.to(GPU) if torch.is_tensor(x) else x, load(path, "cpu", **options))

    return wrapped


def summing_in_float32(product):
    """As a GPU does. The CPU sums 16-bit products in 16 bits, or refuses them."""

    def widened(value):
        return (
            value.astype(mx.float32)
            if getattr(value, "dtype", mx.int8) in (mx.float16, mx.bfloat16)
            else value
        )

    return lambda x, *args, **options: product(
        *tree_map(widened, (x, *args)), **tree_map(widened, options)
    ).astype(x.dtype)


class MetalGpu:
    """MLX as on a Mac: the default device is the GPU, until a program says otherwise."""

    def __init__(self, monkeypatch):
        self.on_gpu, self.spoiled, self._monkeypatch = True, 0, monkeypatch
        monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu if self.on_gpu else mx.cpu))
        monkeypatch.setattr(mx, "set_default_device", self._set_default)
        monkeypatch.setattr(mx, "stream", self._stream)
        monkeypatch.setattr(mx, "device_info", lambda device=None: {"device_name": "Apple M9"})
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        for name in ("quantized_matmul", "gather_qmm", "gather_mm"):
            monkeypatch.setattr(mx, name, summing_in_float32(getattr(mx, name)))
        self._quantize = mx.quantize
        self.spoil("quantize", None)

    def spoil(self, name, fault, when=lambda *args, **options: True):
        """Of several results, the second is spoiled: `quantize`'s scales."""
        module, _, name = name.rpartition(".")
        owner = getattr(mx, module) if module else mx
        real = self._quantize if name == "quantize" else getattr(owner, name)

        def spoiled(*args, stream=None, **options):
            result = real(*args, **options)
            if not (
                fault and (self.on_gpu if stream is None else stream == mx.gpu) and when(*args, **options)
            ):
                return result
            self.spoiled += 1
            return (
                fault(result) if isinstance(result, mx.array) else [result[0], fault(result[1]), *result[2:]]
            )

        self._monkeypatch.setattr(owner, name, spoiled)

    def _set_default(self, device):
        self.on_gpu = device == mx.gpu

    @contextmanager
    def _stream(self, device):
        before, self.on_gpu = self.on_gpu, device == mx.gpu
        try:
            yield
        finally:
            self.on_gpu = before
