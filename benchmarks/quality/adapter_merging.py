"""Merge an adapter into a 4-bit folder and into its float source, and see what rounding leaves of it.

Usage: python -m benchmarks.quality.adapter_merging QUANTIZED_FOLDER FLOAT_FOLDER ADAPTER SCRATCH_FOLDER
"""

import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm.utils import load_model

from mlx_assay.checkpoint.text import read_json
from mlx_assay.convert.merging import UpdateLost
from mlx_assay.convert.options import Options
from mlx_assay.workflow import FolderSpec, make_folder


def stock_weights(folder: Path, modules: list[str]) -> list[mx.array]:
    layers = dict(load_model(folder)[0].named_modules())
    weights = []
    for layer in map(layers.__getitem__, modules):
        layer.set_dtype(mx.float32)
        if "scales" in layer:
            weights.append(
                mx.dequantize(layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits)
            )
        else:
            weights.append(layer.weight)
    return weights


def share_kept(model: Path, merged: Path, adapter: Path) -> float:
    """Over every changed weight, as stock mlx-lm loads it. The adapter is in mlx-lm's layout."""
    parts = mx.load(str(adapter / "adapters.safetensors"))
    scale = read_json(adapter / "adapter_config.json")["lora_parameters"]["scale"]
    modules = [name.removesuffix(".lora_a") for name in parts if name.endswith(".lora_a")]
    along = whole = 0.0
    for module, before, after in zip(
        modules, stock_weights(model, modules), stock_weights(merged, modules), strict=True
    ):
        update = scale * (parts[f"{module}.lora_a"] @ parts[f"{module}.lora_b"]).T
        along += (update * (after - before)).sum().item()
        whole += update.square().sum().item()
    return along / whole


def main(quantized: str, floats: str, adapter: str, scratch: str) -> None:
    cases = [
        (quantized, {}),
        (floats, {}),
        (quantized, {"bits": 4}),
        (quantized, {"bits": 8}),
        (quantized, {"dequantize": True, "dtype": "bfloat16"}),
        (floats, {"bits": 4}),
        (floats, {"bits": 4, "dtype": "float32"}),
    ]
    for index, (model, options) in enumerate(cases):
        print(f"{model} {options}", flush=True)
        output = Path(scratch, str(index))
        try:
            merged = make_folder(
                model, output, FolderSpec(Options(adapter=adapter, **options), verifies=False)
            )
        except UpdateLost as lost:
            print(f"  Fails: {lost.share:.1%} of the update would be kept")
            continue
        kept = share_kept(Path(model), output, Path(adapter))
        print(
            f"  {kept:.1%} is kept ({merged.update_kept:.1%} by the sample), "
            f"in {merged.tensor_bytes / 1e6:.0f} MB"
        )
        if not options:
            text = mlx_lm.generate(*mlx_lm.load(output), "Paris is", max_tokens=2)
            print(f"  Stock mlx-lm writes {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
