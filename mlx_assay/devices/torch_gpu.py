"""PyTorch's GPU, MPS or CUDA: whether some work may use it, and the check of a model's forward pass."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import transformers

from mlx_assay.devices.torch_operations import CPU, spot_checks
from mlx_assay.devices.trust import (
    DeviceFault,
    SelfCheck,
    describe,
    distrust,
    gpu_allowed,
    passes,
    require_close,
)
from mlx_assay.errors import DownloadFailed
from mlx_assay.log import logger, notice

T = TypeVar("T")
CheckFor = Callable[[torch.device], SelfCheck]

MPS_ELEMENTS = 1 << 31
"""MPS indexes with 32 bits in places, and gives zeros past that with no error (pytorch issue 188756)."""
TINY_VOCABULARY = 96
# Of the largest value. TF32 would be ten times this.
_FLOAT32_TOLERANCE = 1e-4


def offered_gpu() -> torch.device | None:
    if not gpu_allowed():
        return None
    if torch.cuda.is_available():
        # TF32 keeps 10 bits of a product, which is more error than the faults that we look for.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        return torch.device("cuda")
    return torch.device("mps") if torch.backends.mps.is_available() else None


def gpu_model(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.mps.get_name()


def torch_check(work: str, run: Callable[[torch.device], None], device: torch.device) -> SelfCheck:
    name = "PyTorch's CUDA GPU" if device.type == "cuda" else "PyTorch's MPS GPU"
    return SelfCheck(work, name, partial(_versions, device), partial(run, device))


def reference_check(device: torch.device) -> SelfCheck:
    return torch_check("the PyTorch reference", partial(compare_tiny_model, backward=False), device)


def trusted_device(largest: int, check_for: CheckFor = reference_check) -> torch.device:
    """The GPU if it passes the check and can hold a tensor of `largest` elements, and otherwise the CPU."""
    gpu = offered_gpu()
    if gpu is None:
        return CPU
    check = check_for(gpu)
    if gpu.type != "cuda" and largest >= MPS_ELEMENTS:
        notice(
            f"Note: {check.work} runs on the CPU, because {largest:,} values at once are too many for MPS."
        )
        return CPU
    return gpu if passes(check) else CPU


def on_trusted_device(work: Callable[[torch.device], T], largest: int, check_for: CheckFor) -> T:
    """Do the work on `trusted_device`. If it goes wrong on a GPU in any way, do it again on the CPU."""
    device = trusted_device(largest, check_for)
    if device != CPU:
        check = check_for(device)
        try:
            return work(device)
        except (OSError, DownloadFailed):
            raise
        except DeviceFault as fault:
            distrust(check, fault)
        except Exception as error:
            # It may be out of memory, or lack an operation. If the input is at fault, the CPU says so too.
            logger.debug("The traceback:", exc_info=True)
            notice(f"Note: {check.work} starts again on the CPU. On {check.gpu} it met {describe(error)}.")
    return work(CPU)


def tiny_model(model_type: str = "qwen3_moe") -> torch.nn.Module:
    """transformers' own code, with the same weights each time. By default the second block has experts."""
    # Every token goes to every expert, so that rounding cannot tip a choice between them.
    experts = {
        "mlp_only_layers": [0],
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    }
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=64,
        intermediate_size=64,
        max_position_embeddings=512,
        vocab_size=TINY_VOCABULARY,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        **(experts if model_type == "qwen3_moe" else {}),
    )
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=generator) / 8
        weight.copy_(noise if weight.ndim > 1 else 1 + noise)
    return model.eval()


def tiny_windows(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(TINY_VOCABULARY, size=(count, length)).tolist()


def compare_tiny_model(device: torch.device, *, backward: bool) -> None:
    with spot_checks(device):
        found = _outputs(device, backward)
    for what, expected in _outputs(CPU, backward).items():
        require_close(what, found[what].numpy(), expected.numpy(), _FLOAT32_TOLERANCE)


def _outputs(device: torch.device, backward: bool) -> dict[str, torch.Tensor]:
    model, results = tiny_model().to(device), {}
    # MPS has another attention kernel for a few tokens.
    for length in (40, 3):
        with torch.set_grad_enabled(backward):
            embedded = model.get_input_embeddings()(torch.tensor(tiny_windows(2, length), device=device))
            logits = model(inputs_embeds=embedded.requires_grad_(backward), use_cache=False).logits
            results[f"a model's output for {length} tokens"] = logits.detach()
            if backward:
                gradient = torch.autograd.grad(logits, embedded, logits.detach())[0]
                results[f"a model's gradient for {length} tokens"] = gradient
    # As weights are read: 16-bit pieces go into their places in a float32 tensor.
    values = torch.randn(1536, generator=torch.Generator().manual_seed(0))
    pixels = torch.zeros(1536, device=device)
    pixels[:700], pixels[700:] = values[:700].bfloat16(), values[700:].half()
    patches = torch.nn.functional.conv2d(pixels.view(2, 3, 16, 16), pixels[:384].view(8, 3, 4, 4), stride=4)
    normed = torch.nn.functional.layer_norm(patches.flatten(2).mT, [8], pixels[8:16], pixels[16:24])
    results["a vision tower's first layers"] = torch.nn.functional.gelu(normed)
    return {what: result.to(CPU, copy=True) for what, result in results.items()}


def _versions(device: torch.device) -> list[str]:
    settings = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("PYTORCH_"))
    return [gpu_model(device), torch.__version__, transformers.__version__, *settings]


@contextmanager
def half_the_threads() -> Iterator[None]:
    """Leave the other cores to another process."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, before // 2))
    try:
        yield
    finally:
        torch.set_num_threads(before)
