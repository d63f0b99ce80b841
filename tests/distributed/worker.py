"""One rank of a launch that runs many cases, since starting the ranks costs more than a case does.

python -m tests.distributed.worker CASES.json RESULTS_FOLDER
"""

import gc
import json
import pickle
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from mlx_assay.upstream.mlx_lm.startup import defer_mlx_lm_imports

if __name__ == "__main__":
    defer_mlx_lm_imports()

import mlx.core as mx
from click.testing import CliRunner

from mlx_assay.cli import cli
from mlx_assay.distributed.parts import open_own
from mlx_assay.distributed.ranks import launched
from mlx_assay.distributed.share import load_share
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import tune_for_device

IDS = np.random.default_rng(1).integers(6, 262, (2, 29))
STEPS = 6


def exercise(model):
    """The logits of a batch, and a greedy reply that passes the tiny Phis' window and LongRoPE limit."""
    logits = np.array(model(mx.array(IDS)).astype(mx.float32))
    cache, ids, steps = model.make_cache(), mx.array(IDS), []
    for _ in range(STEPS):
        steps.append(model(ids, cache=cache)[:, -1].astype(mx.float32))
        ids = steps[-1].argmax(-1, keepdims=True)
        mx.eval(ids)
    return {"logits": logits, "steps": np.array(mx.stack(steps))}


def run_model(ranks, folder, parallel, tuned=False):
    gc.collect()
    before = mx.get_active_memory()
    model = load_share(open_own(folder, ranks), ranks, parallel)
    gc.collect()
    memory = mx.get_active_memory() - before
    return exercise(tune_for_device(model) if tuned else model) | {"memory": memory}


def run_command(_, arguments, codes=None):
    """`codes` is a file with the `SameCodes` of the run that this one is compared with."""
    with patch.object(mx, "quantize", pickle.loads(Path(codes).read_bytes())) if codes else nullcontext():
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    print(arguments, result.stderr, file=sys.stderr)
    return {"status": result.exit_code, "stdout": result.stdout, "stderr": result.stderr}


def main():
    results = {}
    # A reused buffer can be twice its tensor's size, which at these sizes would hide the share.
    mx.set_cache_limit(0)
    with launched("test") as ranks:
        for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
            case = case[ranks.rank] if isinstance(case, list) else case
            try:
                results[name] = (run_command if "arguments" in case else run_model)(ranks, **case)
            except InputError as error:
                results[name] = {"refusal": str(error)}
    Path(sys.argv[2], f"{ranks.rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
