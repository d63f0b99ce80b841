"""Write tests/inputs/data/makers.npz: one weight, packed and unpacked by each format's own code.

None of these packages is a dependency, and two no longer install beside transformers 5. Give a folder into
which the wheels of auto-gptq 0.7.1, autoawq 0.2.7, compressed-tensors 0.21, loguru and bitsandbytes 0.51
are unzipped. The samples of a maker that is not named stay as they are.
"""

import argparse
import copy
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import safetensors.torch
import torch

SAMPLES = Path(__file__).parents[2] / "tests/inputs/data/makers.npz"
OUTPUTS, INPUTS = 32, 128
Sample = tuple[str, dict, dict[str, torch.Tensor], torch.Tensor]
"""A name, the quantization_config, the stored tensors, and the weight that the maker reads from them."""


def linear(dtype: torch.dtype) -> torch.nn.Linear:
    torch.manual_seed(0)
    return torch.nn.Linear(INPUTS, OUTPUTS, bias=False, dtype=dtype).requires_grad_(False)


def grid(weight: torch.Tensor, bits: int, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zeros `[outputs, groups]`, with a step to spare at each end."""
    groups = weight[:, order.argsort(stable=True)].float().reshape(OUTPUTS, int(order.max()) + 1, -1)
    scales = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 2.1)).half()
    return scales, (-groups.amin(-1) / scales).round().clamp(min=1).half()


def gptq() -> Iterator[Sample]:
    maker = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for bits, size, scattered in [
        (2, 64, False),
        (3, 32, False),
        (4, 64, False),
        (4, 64, True),
        (8, -1, False),
    ]:
        layer, order = linear(torch.float16), torch.arange(INPUTS, dtype=torch.int32) // (size % (INPUTS + 1))
        order = order[torch.randperm(INPUTS)] if scattered else order
        packed = maker.QuantLinear(bits, size, INPUTS, OUTPUTS, bias=False)
        packed.pack(layer, *grid(layer.weight, bits, order), order)
        config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": scattered}
        weight = packed(torch.eye(INPUTS, dtype=torch.float16)).T
        yield f"gptq-{bits}" + "-act-order" * scattered, config, packed.state_dict(), weight


def awq() -> Iterator[Sample]:
    maker, layer = importlib.import_module("awq.modules.linear.gemm"), linear(torch.float16)
    scales, zeros = (part.T.contiguous() for part in grid(layer.weight, 4, torch.arange(INPUTS) // 64))
    packed = maker.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales, zeros=zeros)
    weight = maker.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    yield (
        "awq-4",
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"},
        packed.state_dict(),
        weight,
    )


def compressed_tensors() -> Iterator[Sample]:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for preset in (
        *("W4A16", "W4A16_ASYM", "W3A16", "W8A16", "W8A8"),
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16"),
    ):
        scheme = copy.deepcopy(quantization.preset_name_to_scheme(preset, ["Linear"]))
        settings = scheme.weights
        if settings.group_size == 128:
            settings.group_size = 64
        if settings.block_structure:
            settings.block_structure = [16, 32]
        model = torch.nn.Sequential(layer := linear(torch.bfloat16))
        quantization.apply_quantization_config(
            model, quantization.QuantizationConfig(config_groups={"all": scheme})
        )
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.reshape(rows, OUTPUTS // rows, columns, -1)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, settings, overall)
        layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros.reshape(layer.weight_zero_point.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        config = compressor.quantization_config.model_dump(mode="json")
        compressor.decompress_model(model)
        yield preset.lower(), config, stored, layer.weight.data


def bitsandbytes() -> Iterator[Sample]:
    maker = importlib.import_module("bitsandbytes")
    for name, kind, dtype, block, is_nested, storage in [
        ("nf4", "nf4", torch.float32, 64, False, torch.uint8),
        ("nf4-double", "nf4", torch.bfloat16, 64, True, torch.uint8),
        ("nf4-for-fsdp", "nf4", torch.bfloat16, 64, True, torch.bfloat16),
        ("fp4", "fp4", torch.float16, 256, False, torch.uint8),
        ("fp4-double", "fp4", torch.float32, 64, True, torch.uint8),
    ]:
        layer = maker.nn.Linear4bit(INPUTS, OUTPUTS, bias=False)
        settings = {"compress_statistics": is_nested, "quant_type": kind, "quant_storage": storage}
        layer.weight = maker.nn.Params4bit(linear(dtype).weight, blocksize=block, module=layer, **settings)
        weight = maker.functional.dequantize_4bit(layer.to("cpu").weight.data, layer.weight.quant_state)
        config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
        yield f"bnb-{name}", config, layer.state_dict(), weight
    layer = maker.nn.Linear8bitLt(INPUTS, OUTPUTS, bias=False, has_fp16_weights=False)
    layer.load_state_dict(linear(torch.float16).state_dict())
    stored = layer.to("cpu").state_dict()
    weight = maker.functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"])
    yield "bnb-int8", {"quant_method": "bitsandbytes", "load_in_8bit": True}, stored, weight


MAKERS = {maker.__name__: maker for maker in (gptq, awq, compressed_tensors, bitsandbytes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path)
    parser.add_argument("--makers", nargs="+", choices=MAKERS, default=list(MAKERS))
    packages, makers = vars(parser.parse_args()).values()
    sys.path.append(str(packages))
    # Their `__init__` files import what transformers has since removed. The packing code needs none of it.
    for name in (
        "auto_gptq",
        "auto_gptq.nn_modules",
        "awq",
        "awq.modules",
        "awq.modules.linear",
        "awq.utils",
    ):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(packages.joinpath(*name.split(".")))]
    files = dict(np.load(SAMPLES))
    for name, config, stored, weight in (sample for maker in makers for sample in MAKERS[maker]()):
        tensors = {key: tensor.contiguous() for key, tensor in (stored | {"expected": weight}).items()}
        content = safetensors.torch.save(tensors)
        files[name] = np.frombuffer(content, np.uint8)
        files[f"{name}.json"] = np.array(json.dumps(config).encode())
        print(name, {key: (str(tensor.dtype), *tensor.shape) for key, tensor in stored.items()})
    np.savez_compressed(SAMPLES, **files)


if __name__ == "__main__":
    main()
