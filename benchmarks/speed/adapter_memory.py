"""The memory that `adapter train` adds for each byte of 10 MB of data, in each form that data takes.

Usage: python -m benchmarks.speed.adapter_memory MODEL_FOLDER TEXT_FILE
"""

import json
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path

from mlx_assay.adapters.data import Encoder, examples_sha256, read_splits
from mlx_assay.checkpoint.tokenizer import load_tokenizer

SIZE = 10_000_000


def write(path: Path, start: str, parts: Iterable[str], end: str) -> None:
    """In small writes, which leave the peak as it is."""
    with path.open("wb") as file:
        file.write(start.encode())
        for part in cycle(parts):
            if file.tell() >= SIZE:
                break
            file.write(part.encode())
        file.write(end.encode())


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(model: str, text: str) -> None:
    encoder = Encoder(load_tokenizer(model), 1024, mask_prompt=False)
    lines = [line for line in Path(text).read_text().splitlines() if line.strip()]
    escaped = [json.dumps(line)[1:-1] for line in lines]

    def rows(row: Callable[[str], dict]) -> list[str]:
        return [json.dumps(row(line)) + "\n" for line in lines]

    forms = {
        "plain text": ("", [line + "\n" for line in lines], ""),
        "no whitespace": ("", ["".join(line.split()) for line in lines], ""),
        "digits": ("", [str(number**7) for number in range(100_000)], ""),
        "JSONL, one huge text": ('{"text": "', escaped, '"}'),
        "JSONL, one huge chat": ('{"text": "a b"}\n{"prompt": "Hi", "completion": "', escaped, '"}'),
        "JSONL, a paragraph a line": ("", rows(lambda line: {"text": line}), ""),
        "JSONL, short chats": ("", rows(lambda line: {"prompt": "Go on", "completion": line[:80]}), ""),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, form in forms.items():
            write(path := Path(scratch, "data"), *form)
            # A peak never falls, so each form has a process of its own.
            if os.fork() == 0:
                before = peak()
                examples_sha256(read_splits(path, None, encoder)[0])
                print(f"{name}: {(peak() - before) / path.stat().st_size:.1f} bytes a byte", flush=True)
                os._exit(0)
            os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
