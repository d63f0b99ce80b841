"""Decode prompts that share prefixes on a tiny model of every text family, against each prompt alone.

python -m benchmarks.kv.families [FAMILY...]

Prints the families by the batches that they take, and exits with 1 if any reply differs.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import numpy as np
import transformers

from benchmarks.parity.every_family import text_families
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.quantize.kv import Setting
from mlx_assay.quantize.kv.decoding.batch import replies
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt
from mlx_assay.quantize.kv.decoding.sequences import batching_of
from mlx_assay.quantize.kv.decoding.single import reply_to
from mlx_assay.upstream.mlx.compiling import uncompiled
from tests.models.every_family import save_family

IDS = np.random.default_rng(0).integers(6, 262, 60).tolist()
PROMPTS = [Prompt(ids) for ids in (IDS[:44], IDS[:38] + IDS[50:53], IDS[:38] + IDS[54:57], IDS[45:50])]
LIMITS = [5, 2, 4, 4]
# Few enough tokens are quantized, at enough bits, that the likeliest token should stay the same.
SETTING = Setting((8,), (8,), group_size=32, recent=8)
WRONG = "differs"


def outcome(model_type: str, work: Path) -> str:
    try:
        save_family(work / "source", model_type)
        model = load_model(convert(work / "source", work / "out").folder)
    except InputError:
        return "refused by convert"
    for how in (Decoding(()), Decoding((), SETTING)):
        alone = [list(reply_to(model, *pair, how)) for pair in zip(PROMPTS, LIMITS, strict=True)]
        if dict(replies(model, PROMPTS, LIMITS, how)) != dict(enumerate(alone)):
            return f"{WRONG}{' when quantized' * bool(how.setting)}"
    return batching_of(model).name.lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="Default: all.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    families = defaultdict(list)
    for model_type in parser.parse_args().families or text_families():
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stderr(io.StringIO()), uncompiled():
            try:
                found = outcome(model_type, Path(work))
            # One family's failure should not hide the others' results.
            except Exception as error:
                found = f"{WRONG}: {error!r:.150}"
        families[found].append(model_type)
    for found, names in families.items():
        print(f"{found} ({len(names)}): {', '.join(names)}")
    sys.exit(any(found.startswith(WRONG) for found in families))


if __name__ == "__main__":
    main()
