"""Time and cache bytes of batches and beams, against an earlier release and stock mlx-lm.

python -m benchmarks.kv.sharing FOLDER TEXT CASE... [--peer mlx-lm|transformers|alone] [--repeats 3]

It drives `mlx-assay generate --json`, so it measures an earlier release if that is first on the path. Times
leave out loading. Each run prints a hash of its replies, which is equal where the tokens are.
"""

import argparse
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import mlx_assay

# isort: split
import mlx.core as mx
import mlx_lm
import torch
import transformers
from click.testing import CliRunner

from mlx_assay.cli import cli as command

ROWS, BEAMS, NEW_TOKENS = 16, 8, 16
LONG, SHORT = 1024, 64
TOPICS = "rivers bread glass winter music iron bees maps salt chess wool tides rice bridges clocks paper"


def job(case: str, tokenizer: Any, text: str) -> tuple[list[str], int, int]:
    """Prompts as raw text, the number of beams, and that of new tokens."""
    ids = tokenizer.encode(text[: 20 * LONG], verbose=False)
    pieces = [tokenizer.decode(ids[row * 2 * SHORT :][:SHORT]) for row in range(ROWS)]

    def chat(topic: str) -> str:
        turns = {"system": tokenizer.decode(ids[:LONG]), "user": f"Describe {topic}."}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    chats = list(map(chat, TOPICS.split()))
    return {
        "shared": (chats, 1, NEW_TOKENS),
        "beams": (chats[:1], BEAMS, NEW_TOKENS),
        "single": (chats[:1], 1, NEW_TOKENS),
        "short": (pieces[:1], 1, SHORT),
        "unshared": (pieces, 1, NEW_TOKENS),
    }[case]


def ours(folder: Path, prompts: list[str], beams: int, new: int) -> tuple[list[list[int]], float, int]:
    words = ["generate", str(folder), "--raw", "--json", f"--max-tokens={new}", f"--beams={beams}"]
    result = CliRunner().invoke(command, [*words, *(f"--prompt={prompt}" for prompt in prompts)])
    found = json.loads(result.stdout)
    seconds = found["prompt_seconds"] + found["reply_seconds"]
    return [reply["tokens"] for reply in found["replies"]], seconds, found["cache_bytes"]


def stock(folder: Path, prompts: list[str], new: int) -> tuple[list[list[int]], float, int]:
    """In float32 and on our BLAS, which is many times quicker than mlx-lm as it is installed."""
    model, tokenizer = mlx_lm.load(str(folder))[:2]
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    ids, start = [tokenizer.encode(prompt) for prompt in prompts], time.perf_counter()
    found = mlx_lm.batch_generate(
        model, tokenizer, ids, max_tokens=new, return_prompt_caches=True, return_token_ids=True
    )
    seconds = time.perf_counter() - start
    return found.token_ids, seconds, sum(layer.nbytes for cache in found.caches for layer in cache)


def reference(folder: Path, prompts: list[str], beams: int, new: int) -> tuple[list[list[int]], float, int]:
    """Each prompt alone. The cache is filled once and repeated, so that not every beam reads the prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, replies, start = transformers.AutoTokenizer.from_pretrained(folder), [], time.perf_counter()
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        with torch.no_grad():
            cache = model.model(ids[:, :-1]).cache
        cache.batch_repeat_interleave(beams)
        found = model.generate(ids, cache=cache, max_new_tokens=new, num_beams=beams, do_sample=False)
        replies.append(found[0, ids.shape[1] :].tolist())
    return replies, time.perf_counter() - start, 0


def measured(
    peer: str | None, folder: Path, prompts: list[str], beams: int, new: int
) -> tuple[list[list[int]], float, int]:
    if peer == "alone":
        each, times, sizes = zip(*(ours(folder, [prompt], beams, new) for prompt in prompts), strict=True)
        return [reply for [reply] in each], sum(times), max(sizes)
    if peer == "mlx-lm":
        return stock(folder, prompts, new)
    return (reference if peer else ours)(folder, prompts, beams, new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="+", choices=["shared", "beams", "single", "short", "unshared"])
    parser.add_argument("--peer", choices=["mlx-lm", "transformers", "alone"])
    parser.add_argument("--repeats", type=int, default=1, help="The quickest counts.")
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.folder)
    name = given.peer or Path(mlx_assay.__file__).parents[1].name
    for case in given.cases:
        asked = job(case, tokenizer, given.text.read_text(encoding="utf-8"))
        runs = (measured(given.peer, given.folder, *asked) for _ in range(given.repeats))
        replies, seconds, size = min(runs, key=lambda run: run[1])
        # mlx-lm leaves out the stop token.
        spoken = [[token for token in reply if token != tokenizer.eos_token_id] for reply in replies]
        digest = hashlib.sha256(str(spoken).encode()).hexdigest()[:12]
        print(
            f"{case}, {name}: {seconds:.2f} s, {size / 1e6:.1f} MB, {sum(map(len, spoken))} tokens {digest}"
        )


if __name__ == "__main__":
    main()
