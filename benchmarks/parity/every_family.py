"""Convert a tiny model of every text family that mlx-lm and transformers both define.

`mlx_lm.load` opens each folder, which then runs against transformers over the context that it declares.
`verify` gives its verdict. A folder is silently wrong if the two differ and it passes, or if the conversion
did not say why. Prints the table of docs/models.md, and exits with 1 if any is silently wrong.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import torch
import transformers
from mlx_lm.utils import load_model

from mlx_assay.checkpoint.config import context_length
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models.registry import family_for
from mlx_assay.upstream.mlx_lm.definitions import model_types
from mlx_assay.verify import verify
from tests import tiny
from tests.models.every_family import as_transformers_4, is_text_family, save_family, tiny_config

TOLERANCE = 2e-4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# Rounding a logit to bfloat16 moves it by up to this share of its size.
BFLOAT16_STEP = 2**-8
SAVED, WRONG = "as saved", "silently wrong"


class Outcome(NamedTuple):
    verdict: str
    error: float = 0.0
    why: str = ""
    fault: str = ""
    """What `verify` finds in a folder whose logits are right."""


def outcome(source: Path, output: Path, expected: np.ndarray, *, verifies: bool = False) -> Outcome:
    """Without `verifies`, the verdict is "right" or "differs", in place of "passes" or "fails"."""
    try:
        convert(source, output)
    except InputError as error:
        return Outcome("refused", why=str(error).partition(". ")[0].rstrip("."))
    try:
        model, _, config = mlx_lm.load(str(output), return_config=True)
    # mlx-lm and transformers raise many kinds of error on a config that they cannot read.
    except Exception as error:
        return Outcome(WRONG, why=f"does not open: {type(error).__name__}")
    tokens = min(context_length(config), tiny.IDS.shape[1])
    error = float(np.abs(np.array(model(mx.array(tiny.IDS[:, :tokens]))) - expected[:, :tokens]).max())
    known = family_for(config).deviations(config)
    is_small = bool(known) and all(found.tolerance for found in known)
    is_right = error <= (max(TOLERANCE, BFLOAT16_STEP * np.abs(expected).max()) if is_small else TOLERANCE)
    why = [f"written as {config['model_type']}"] if "repaired_from" in config else []
    why += [f"declares {tokens} tokens"] if tokens < tiny.IDS.shape[1] else []
    why += [str(found).removeprefix("mlx-lm ") for found in known]
    if not is_right and (is_small or not known):
        verdict = WRONG
    elif verifies:
        report = verify(output)
        verdict = ("passes" if is_right else WRONG) if report.passed else "fails"
        if is_right and not report.passed:
            return Outcome(verdict, error, "; ".join(why), ". ".join(report.verdict.split(". ")[:2]))
    else:
        verdict = "right" if is_right else "differs"
    return Outcome(verdict, error, "; ".join(why))


def quantizes_as_mlx_does(source: Path, floats: Path, output: Path) -> bool:
    convert(source, output, bits=4, group_size=32)
    (ours, config), (theirs, _) = load_model(output), load_model(floats)

    def width(path: str, module: nn.Module) -> dict | bool:
        return hasattr(module, "to_quantized") and config["quantization"].get(path, True)

    nn.quantize(theirs, 32, config["quantization"]["bits"], class_predicate=width)
    return mx.array_equal(ours(mx.array(tiny.IDS)), theirs(mx.array(tiny.IDS))).item()


def variants(model_type: str) -> dict[str, dict]:
    """Settings that some releases have and the family's defaults do not."""
    config, found = tiny_config(model_type), {SAVED: {}}
    rope = getattr(config, "rope_parameters", None) or {}
    # transformers has no YaRN for these.
    if rope.get("rope_type") == "default" and model_type not in ("phi3", "phimoe", "recurrent_gemma"):
        found["YaRN"] = {"rope_parameters": rope | YARN}
    if getattr(config, "sliding_window", 0) is None:
        switch = {"use_sliding_window": True} if hasattr(config, "use_sliding_window") else {}
        found["a window"] = {"sliding_window": 16, **switch}
    return found


def sweep(model_type: str, work: Path) -> dict[str, Outcome]:
    outcomes = {}
    for variant, settings in variants(model_type).items():
        source, output = work / variant, work / f"{variant} out"
        with torch.no_grad():
            model = save_family(source, model_type, **settings)
            expected = model(torch.tensor(tiny.IDS), use_cache=False).logits.numpy()
        outcomes[variant] = outcome(source, output, expected, verifies=not settings)
        if settings or outcomes[variant].verdict == "refused":
            continue
        if not quantizes_as_mlx_does(source, output, work / "quantized"):
            outcomes["4 bits"] = Outcome(WRONG)
        path = source / "config.json"
        path.write_text(json.dumps(as_transformers_4(json.loads(path.read_text()))))
        outcomes["an older config"] = outcome(source, work / "older out", expected)
    return outcomes


def row(model_type: str, outcomes: dict[str, Outcome]) -> str:
    usual = outcomes[SAVED]
    same = {"passes": "right", "fails": "right" if usual.fault else "differs"}.get(
        usual.verdict, usual.verdict
    )
    others = [
        f"{variant}: {other.why if other.verdict == 'right' and other.why else other.verdict}"
        for variant, other in outcomes.items()
        if variant != SAVED and (other.verdict, other.why) != (same, usual.why)
    ]
    error = "" if usual.verdict == "refused" else f"{usual.error:.0e}"
    return f"| {model_type} | {usual.verdict} | {error} | {usual.fault or usual.why} | {'; '.join(others)} |"


def text_families() -> list[str]:
    """Those that mlx-lm and transformers both define."""
    return [name for name in model_types() if name in transformers.CONFIG_MAPPING and is_text_family(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="Default: all.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    verdicts = []
    print("| Family | `verify` | Error | Notes | With other settings |\n|---|---|---|---|---|")
    for model_type in parser.parse_args().families or text_families():
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stderr(io.StringIO()):
            outcomes = sweep(model_type, Path(work))
        print(row(model_type, outcomes), flush=True)
        is_wrong = any(other.verdict == WRONG for other in outcomes.values())
        verdicts.append(WRONG if is_wrong else outcomes[SAVED].verdict)
    print(
        "\n" + ", ".join(f"{kind}: {verdicts.count(kind)}" for kind in ("passes", "fails", "refused", WRONG))
    )
    sys.exit(WRONG in verdicts)


if __name__ == "__main__":
    main()
