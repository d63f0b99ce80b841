"""Each family's largest float32 logit error against PyTorch: ours, and the stock runtime's.

The models are small and random. Phi-3-Vision is opened with the real ViT-L/14 tower, the only one that
mlx-vlm takes, and sees images through two layers of it.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
import numpy as np
import torch

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.models.families import phi3_v
from mlx_assay.models.vision.stock import stock_logits
from mlx_assay.reference.model import open_reference
from tests import tiny
from tests.models import phi
from tests.models.vision import made

Inputs = dict[str, np.ndarray]
VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
SHORT, LONG = {"input_ids": tiny.IDS[:, :16]}, {"input_ids": tiny.IDS}


def cases(root: Path) -> Iterator[tuple[str, Path, dict[str, Any], Inputs]]:
    """A description, a source, the options to convert it with, and the inputs."""
    yield "llama", tiny.save_model(root / "llama"), {}, LONG
    mistral = tiny.save_model(root / "mistral", "mistral", sliding_window=phi.WINDOW)
    yield "mistral, past the window", mistral, {}, LONG
    plain = phi.save(root / "phi3-4k", rope={})
    yield "phi3, within the window", plain, {}, SHORT
    yield "phi3, past the window", plain, {}, LONG
    for model_type in ("phi3", "phimoe"):
        source = phi.save(root / model_type, model_type, sliding_window=1000)
        yield f"{model_type} LongRoPE, below the limit", source, {}, SHORT
        yield f"{model_type} LongRoPE, below the limit, --cap-context", source, {"cap_context": True}, SHORT
        yield f"{model_type} LongRoPE, past the limit", source, {}, LONG
    source = made.save_phi3_v(root / "shallow", tower=made.SHALLOW_VIT_L, crops=2)
    for name, size in (("2 × 1", (100, 200)), ("1 × 2", (200, 100))):
        inputs = phi3_v.image_inputs(open_checkpoint(source), "What is this?", [made.noise(*size)])
        with made.shallow_stock_tower():
            yield f"phi3_v, {name} tiles", source, {}, inputs
    yield "phi3_v, text", made.save_phi3_v(root / "phi3_v", tower=VIT_L, dtype=torch.bfloat16), {}, LONG


def expected(source: Path, inputs: Inputs) -> np.ndarray:
    reference = open_reference(open_checkpoint(source))
    tensors = {name: torch.tensor(value) for name, value in inputs.items()}
    return reference.run([lambda: reference.model(**tensors).logits.numpy()])[0]


def ours(folder: Path, inputs: Inputs) -> np.ndarray:
    seen = {name: value for name, value in inputs.items() if name != "input_ids"}
    return np.array(expand_to_float32(load_model(folder))(mx.array(inputs["input_ids"]), **seen))


def stock(folder: Path, inputs: Inputs) -> np.ndarray:
    if open_checkpoint(folder).config["model_type"] == "phi3_v":
        return stock_logits(folder, inputs)
    return tiny.stock_logits(folder, inputs["input_ids"])


def main() -> None:
    print("| Case | Ours | Stock | At 4 bits, stock against ours |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, source, options, inputs in cases(Path(scratch)):
            floats, quantized = (
                convert(source, f"{source}-{len(options)}-{bits}", bits=bits, **options).folder
                for bits in (None, 4)
            )
            truth = expected(source, inputs)
            gaps = [ours(floats, inputs) - truth, stock(floats, inputs) - truth]
            gaps.append(stock(quantized, inputs) - ours(quantized, inputs))
            print(f"| {name} |", *(f"{np.abs(gap).max():.2g} |" for gap in gaps), flush=True)


if __name__ == "__main__":
    main()
