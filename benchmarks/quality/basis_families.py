"""Which changes of basis `--effort high` finds in each family, and whether stock mlx-lm's logits stay.

python -m benchmarks.quality.basis_families MODEL_TYPE...

Each family is a tiny random model. The basis that `high` learns is put on the float32 source.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import mlx_assay  # noqa: F401  (it gives MLX a tuned BLAS on Linux, and must come first)

# isort: split
import numpy as np
from safetensors.numpy import load_file, save_file

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.transforms.basis import BASIS, STREAM, Change, read_basis, rebased
from tests import tiny
from tests.models.every_family import save_family

COLUMNS = ("stream", "heads", "MLP orders", "scales")


def column(change: Change) -> str:
    if change.sides[0].tensor == STREAM:
        return "stream"
    return {"mix": "heads", "order": "MLP orders", "scale": "scales"}[change.kind]


def row(model_type: str, work: Path) -> str:
    save_family(work / "source", model_type)
    (work / "text.txt").write_text(" ".join(map(str, range(70))))
    floats = convert(work / "source", work / "floats").folder
    high = convert(
        work / "source", work / "high", bits=4, effort="high", calibration=work / "text.txt"
    ).folder
    basis = read_basis(high / BASIS) if (high / BASIS).exists() else []
    expected, weights = tiny.stock_logits(floats), load_file(floats / "model.safetensors")
    changed = rebased({name: LazyTensor.of(values) for name, values in weights.items()}, basis)
    weights |= {name: np.array(tensor.read()) for name, tensor in changed.items()}
    save_file(weights, floats / "model.safetensors", {"format": "mlx"})
    error, counts = np.abs(tiny.stock_logits(floats) - expected).max(), Counter(map(column, basis))
    return " | ".join([*(str(counts[name]) for name in COLUMNS), f"{error:.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="+")
    print(
        f"| Family | {' | '.join(COLUMNS)} | Largest error of a logit |\n|---|{'--:|' * (len(COLUMNS) + 1)}"
    )
    for model_type in parser.parse_args().model_types:
        with tempfile.TemporaryDirectory() as work:
            try:
                print(f"| {model_type} | {row(model_type, Path(work))} |", flush=True)
            except InputError as error:
                print(f"| {model_type} | refused: {error} |", flush=True)


if __name__ == "__main__":
    main()
