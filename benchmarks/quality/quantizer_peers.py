"""Make the folders that calibration is compared with: mlx-lm's rounding, GPTQ and AWQ, at equal bytes.

python benchmarks/quality/quantizer_peers.py SOURCE CALIBRATION.txt OUTPUT rtn4|rtn3|gptq|awq
"""

import argparse
from pathlib import Path
from typing import Any

import mlx_assay  # noqa: F401  (it gives MLX a tuned BLAS on Linux, and must come first)

# isort: split
import mlx.core as mx
from mlx_lm.convert import convert
from mlx_lm.quant import awq, gptq
from mlx_lm.utils import load, save

LENGTH = 512


def expanded_matmul(x: mx.array, *parts: mx.array, transpose: bool, **width: Any) -> mx.array:
    """`mx.quantized_matmul` through the BLAS. The result is the same, and far sooner on a CPU."""
    return x @ mx.dequantize(*parts, **width).T


def calibrate(source: str, text: str, output: Path, method: str, windows: int) -> None:
    model, tokenizer, config = load(source, return_config=True)
    # Both methods need float32 on a CPU. Scales go back to 16 bits afterwards, for equal bytes.
    model.set_dtype(mx.float32)
    ids = tokenizer.encode(text)
    step = len(ids) // windows
    data = mx.array([ids[i * step : i * step + LENGTH] for i in range(windows)])
    if method == "gptq":
        model, config["quantization"] = gptq.gptq_quantize(model, data, 4, 64, 4, 64)
    else:
        layout = awq.AWQ_MODEL_CONFIGS[config["model_type"]]
        mx.quantized_matmul = expanded_matmul
        awq.awq_quantize(model, data, layout, group_size=64, bits=4, embed_group_size=64, n_grid=10)
        config = awq.update_config(model, config)
    model.set_dtype(mx.bfloat16)
    save(output, source, model, tokenizer, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("method", choices=["rtn4", "rtn3", "gptq", "awq"])
    parser.add_argument("--windows", type=int, default=32)
    args = parser.parse_args()
    if args.method.startswith("rtn"):
        convert(args.source, args.output, quantize=True, q_bits=int(args.method[-1]), q_group_size=64)
    else:
        text = args.calibration.read_text(encoding="utf-8")
        calibrate(args.source, text, args.output, args.method, args.windows)


if __name__ == "__main__":
    main()
