"""Merge an adapter into a 4-bit folder and into its float source, and see what rounding leaves of it.

Usage: python -m benchmarks.adapter_merging MLX_FOLDER SOURCE ADAPTER SCRATCH_FOLDER
"""

import sys
from pathlib import Path

from mlx_assay.adapters.merge import merge_adapter


def main(quantized: str, source: str, adapter: str, scratch: str) -> None:
    cases = {
        "4 bits, kept at 4": (quantized, {}),
        "4 bits, to 8": (quantized, {"bits": 8}),
        "4 bits, dequantized": (quantized, {"dequantize": True}),
        "floats, to 4 bits": (source, {"bits": 4}),
        "floats, to float32": (source, {"dtype": "float32"}),
    }
    for index, (name, (model, options)) in enumerate(cases.items()):
        output, verifies = Path(scratch, str(index)), "dtype" in options
        merged = merge_adapter(model, adapter, output, revision=None, verifies=verifies, **options)
        print(f"{name}: {merged.update_kept:.0%} of the update is kept", flush=True)
        if merged.report:
            print(f"  Logits are within {merged.peft_error:.1e} of PEFT's. {merged.report.verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
