"""Convert and verify a tiny model of every vision family that mlx-vlm and transformers both define.

Stock mlx-vlm then runs each folder on a picture, against transformers. A folder is silently wrong if the two
differ and it passes. Prints the table of docs/models.md, and exits with 1 if any is. Most families'
processors need torchvision, and Gemma 3n's tower needs timm.
"""

import argparse
import contextlib
import io
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from benchmarks.parity.every_family import BFLOAT16_STEP, TOLERANCE, WRONG, Outcome
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models.registry import family_for
from mlx_assay.models.vision.processor import processed_inputs
from mlx_assay.models.vision.stock import stock_logits
from mlx_assay.reference.definition import require_reference
from mlx_assay.upstream.mlx_vlm.definitions import vision_types
from mlx_assay.verify import verify
from tests.models.vision import every_family, made

TEXT = "The ferry leaves at seven, unless fog closes the harbour. Tides turn twice a day."
MAX_SECONDS = 200
ONLY_STOCK = "The conversion is right, but no stock runtime is. mlx-vlm "
UNMEASURED = "not measured"
VERDICTS = ("passes", "fails", "not verified", "refused", UNMEASURED, WRONG)


def brief(text: object) -> str:
    return " ".join(str(text).replace("|", "/").split())[:300]


def first_sentence(error: InputError) -> str:
    return brief(error).partition(". ")[0]


def outcome(model_type: str, work: Path) -> Outcome:
    source, output = work / "source", work / "out"
    # A short text and a small picture keep each family to seconds.
    work.mkdir(parents=True)
    (work / "text.txt").write_text(TEXT)
    (picture := made.noise(168, 112)).save(work / "picture.png")
    try:
        every_family.save(source, model_type)
    except Exception as error:  # A shrunk config breaks a model in any way.
        return Outcome(UNMEASURED, why=f"no tiny model: {type(error).__name__}: {brief(error)}")
    try:
        convert(source, output)
        # The command asks this too, before it writes.
        require_reference(open_checkpoint(source), trust_remote_code=False)
    except InputError as error:
        is_sound = str(error).startswith("transformers loads this checkpoint")
        why = first_sentence(error).removeprefix(f"{model_type} ")
        return Outcome("refused", why="does not take it as transformers saves it" if is_sound else why)
    inputs = processed_inputs(open_checkpoint(source), "What is this?", [picture])
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_pretrained(source)
        expected = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits.numpy()
    try:
        report = verify(output, text=work / "text.txt", image=work / "picture.png")
    except InputError as error:
        return Outcome("not verified", why=first_sentence(error))
    try:
        gap = float(np.abs(stock_logits(output, inputs) - expected)[:, -8:].max())
    except Exception:  # mlx-vlm raises many kinds.
        gap = np.nan
    config = open_checkpoint(output).config
    known = family_for(config).deviations(config)
    why = "; ".join(str(found).removeprefix("mlx-vlm ") for found in known)
    if not report.passed:
        return Outcome(
            "fails",
            gap,
            why
            if any(not found.tolerance for found in known)
            else brief(report.verdict).removeprefix(ONLY_STOCK),
        )
    limit = BFLOAT16_STEP * np.abs(expected).max() if known else TOLERANCE * max(1, np.abs(expected).max())
    return Outcome("passes" if gap <= limit else WRONG, gap, why)


def limited_outcome(model_type: str, work: Path) -> Outcome:
    """Some of mlx-vlm's layers are very slow on a CPU."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(MAX_SECONDS)
    try:
        return outcome(model_type, work)
    except KeyboardInterrupt:
        if signal.alarm(0):
            raise
        return Outcome(UNMEASURED, why=f"takes over {MAX_SECONDS} s")
    finally:
        signal.alarm(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="Default: all.")
    parser.add_argument("--keep", type=Path, help="A folder in which to leave the models.")
    arguments = parser.parse_args()
    shared = [name for name in vision_types() if name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    verdicts = []
    print("| Family | `verify` | Error | Notes |\n|---|---|---|---|")
    for model_type in arguments.families or shared:
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stderr(io.StringIO()):
            found = limited_outcome(model_type, Path(arguments.keep or work, model_type))
        error = f"{found.error:.0e}" if found.error > 0 else ""
        print(f"| {model_type} | {found.verdict} | {error} | {found.why} |", flush=True)
        verdicts.append(found.verdict)
    print("\n" + ", ".join(f"{kind}: {verdicts.count(kind)}" for kind in VERDICTS))
    sys.exit(WRONG in verdicts)


if __name__ == "__main__":
    main()
