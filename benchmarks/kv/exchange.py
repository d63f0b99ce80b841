"""Exchange prompt caches with real mlx-lm 0.32 and 0.31, both ways, and compare the next tokens.

pip install --no-deps --target old mlx-lm==0.31.3
python -m benchmarks.kv.exchange old FOLDER...

Each version runs in a process of its own, in float32, so that rounding cannot break a tie differently.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from click.testing import CliRunner

from mlx_assay.cli import cli
from mlx_assay.quantize.kv.prompts import save_prompt

OPENING = "The keeper of the lighthouse wrote down each ship that passed, with its flag and its cargo. " * 3
REST = "One night in March"
TOKENS = 12

# For each (ours, theirs, bits): write theirs, then go on from both files.
STOCK = """
import json, sys, mlx_assay, mlx.core as mx, mlx_lm
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache
folder, opening, rest, count, jobs = json.loads(sys.argv[1])
model, tokenizer = mlx_lm.load(folder)
model.set_dtype(mx.float32)
def reply(path):
    ids = mx.array(tokenizer.encode(rest, add_special_tokens=False))
    return zip(*generate_step(ids, model, prompt_cache=load_prompt_cache(path), max_tokens=count))
replies = []
for ours, theirs, bits in jobs:
    cache = make_prompt_cache(model)
    model(mx.array([tokenizer.encode(opening)]), cache=cache)
    cache = [c.to_quantized(64, bits) if bits and type(c).__name__ == "KVCache" else c for c in cache]
    save_prompt_cache(theirs, cache, {"model": folder})
    (expected, scores), (found, found_scores) = reply(theirs), reply(ours)
    replies.append([expected, found, (scores[0] - found_scores[0]).abs().max().item()])
print(json.dumps([mlx_lm.__version__, replies]))
"""


def exchange(folder: Path, layout: str, site: str, work: Path) -> None:
    jobs = [
        (f"{work}/ours-{bits}.safetensors", f"{work}/theirs-{bits}.safetensors", bits) for bits in (None, 8)
    ]
    for ours, _, bits in jobs:
        save_prompt(folder, OPENING.strip(), ours, layout=layout, bits=bits, nearest=True, raw=True)
    request = json.dumps([str(folder), OPENING.strip(), " " + REST, TOKENS, jobs])
    environment = os.environ | {"PYTHONPATH": site}
    output = subprocess.check_output([sys.executable, "-c", STOCK, request], env=environment, text=True)
    version, replies = json.loads(output.splitlines()[-1])
    for (_, theirs, bits), (expected, from_ours, gap) in zip(jobs, replies, strict=True):
        flags = ["--prompt-cache", theirs, "--raw", "--max-tokens", str(TOKENS), "--kv-bits", "16", "--json"]
        result = CliRunner().invoke(cli, ["generate", str(folder), "--prompt", " " + REST, *flags])
        from_theirs = json.loads(result.stdout)["replies"][0]["tokens"]
        # Our reply ends at a stop token, and theirs does not.
        same = (from_ours == expected, bool(from_theirs) and from_theirs == expected[: len(from_theirs)])
        case = f"{folder.name:20}{version:8}{bits or 16:3} bits"
        print(
            f"{case}  to it: {same[0]} (log probabilities within {gap:.0e})  from it: {same[1]}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="A folder that holds mlx-lm 0.31.")
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        for layout, site in (("mlx-lm", ""), ("mlx-lm-0.31", arguments.old)):
            with tempfile.TemporaryDirectory() as work:
                exchange(folder.resolve(), layout, site, Path(work))


if __name__ == "__main__":
    main()
