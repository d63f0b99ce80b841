"""Make the folders that calibration is compared with, at equal bytes: mlx-lm's methods and AutoRound.

python -m benchmarks.quality.quantizer_peers SOURCE OUTPUT rtn|gptq|awq|dwq|autoround [--bits 3] [--steps N]

They read our calibration text, or `--calibration FILE`. AutoRound needs `pip install auto-round`.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx_assay  # noqa: F401  (it gives MLX a tuned BLAS on Linux, and must come first)

# isort: split
import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam
from mlx_lm.convert import convert
from mlx_lm.quant import awq, dwq, gptq
from mlx_lm.utils import load, quantize_model, save
from transformers import AutoTokenizer

from mlx_assay.quantize.calibration.text import read_passages, token_windows

GROUP = 64
Windows = list[list[int]]


def expanded_matmul(
    x: mx.array, words: mx.array, scales: mx.array, biases: mx.array, transpose: bool, **width: Any
) -> mx.array:
    """`mx.quantized_matmul` through the BLAS. The result is the same, and far sooner on a CPU."""
    codes = mx.dequantize(words, mx.ones(scales.shape), mx.zeros(scales.shape), **width)
    weights = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
    return x @ weights.flatten(-2).T


def with_mlx_lm(args: argparse.Namespace, windows: Windows) -> None:
    model, tokenizer, config = load(args.source, return_config=True)
    # These methods need float32 on a CPU. Scales go back to 16 bits afterwards, for equal bytes.
    model.set_dtype(mx.float32)
    mx.quantized_matmul = expanded_matmul
    if args.method == "gptq":
        model, config["quantization"] = gptq.gptq_quantize(
            model, mx.array(windows), args.bits, GROUP, args.bits, GROUP
        )
    elif args.method == "awq":
        layout = awq.AWQ_MODEL_CONFIGS[config["model_type"]]
        widths = {"group_size": GROUP, "bits": args.bits, "embed_group_size": GROUP, "embed_bits": args.bits}
        awq.awq_quantize(model, mx.array(windows), layout, **widths, n_grid=10)
        config = awq.update_config(model, config)
    else:
        teacher, (model, config) = model, quantize_model(load(args.source)[0], config, GROUP, args.bits)
        model.set_dtype(mx.float32)
        mx.eval(model.parameters(), teacher.parameters())
        train = [(windows[step % len(windows)], 0) for step in range(args.steps)]
        optimizer = Adam(args.learning_rate, bias_correction=True)
        valid = [(windows[-1][:32], 0)]
        dwq.dwq_quantize(
            model, lambda ids, *_, **__: teacher(ids), optimizer, train, valid, 1, args.length, 0, mx.float32
        )
    model.set_dtype(mx.bfloat16)
    save(args.output, args.source, model, tokenizer, config)


def with_autoround(args: argparse.Namespace, windows: Windows) -> None:
    import torch
    from auto_round import AutoRound

    settings = {"bits": args.bits, "group_size": GROUP, "sym": False, "iters": args.steps, "batch_size": 1}
    data = [torch.tensor([window]) for window in windows]
    with tempfile.TemporaryDirectory() as scratch:
        tuner = AutoRound(
            args.source,
            dataset=data,
            nsamples=len(data),
            seqlen=args.length,
            device_map="cpu",
            enable_torch_compile=False,
            # With one window a step, the least loss would mark the easiest window, and not the best step.
            not_use_best_mse=True,
            **settings,
        )
        tuner.quantize_and_save(scratch, format="mlx")
        model, tokenizer, config = load(
            str(next(Path(scratch).rglob("config.json")).parent), return_config=True
        )
        # It leaves the embedding and the head in floats, so for equal bytes they get plain rounding.
        nn.quantize(model, GROUP, args.bits)
        config["quantization"] = config["quantization_config"] = {"group_size": GROUP, "bits": args.bits}
        save(args.output, args.source, model, tokenizer, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    parser.add_argument("method", choices=["rtn", "gptq", "awq", "dwq", "autoround"])
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--windows", type=int, help="at most this many, spread over the text")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=50, help="of one window: DWQ's, or AutoRound's a block")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="DWQ's")
    args = parser.parse_args()
    start = time.perf_counter()
    if args.method == "rtn":
        convert(args.source, args.output, quantize=True, q_bits=args.bits, q_group_size=GROUP)
    else:
        windows = token_windows(
            read_passages(args.calibration), AutoTokenizer.from_pretrained(args.source), args.length
        )
        count = min(args.windows or len(windows), len(windows))
        windows = [windows[index * len(windows) // count] for index in range(count)]
        (with_autoround if args.method == "autoround" else with_mlx_lm)(args, windows)
    print(f"{args.output}: {time.perf_counter() - start:.0f} seconds")


if __name__ == "__main__":
    main()
