"""Embedding models, rerankers and Whisper: each card's snippet against its source's own library, and the loss
by width.

    python -m benchmarks.tasks.quality WORK [--text FILE] [MODEL...]

The loss is `verify`'s, on `--text` or on its built-in probes. Calibration sees neither.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from mlx_assay.convert import convert
from mlx_assay.publish import publish
from mlx_assay.runtimes.layers import quick_on_cpu
from mlx_assay.runtimes.messages import run_snippet
from mlx_assay.tasks.retrieval import read_examples
from mlx_assay.tasks.speech import RATE, read_clips, word_errors
from mlx_assay.verify import read_report, verify

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "openai/whisper-tiny",
)
WIDTHS = {"8 bits": {"bits": 8}, "4 bits": {"bits": 4}, "4 bits, calibrated": {"bits": 4, "effort": "normal"}}
REPO = "someone/model"


def by_card(folder: Path) -> dict[str, Any]:
    """What the published card's code defines, without the example at its end."""
    [code] = re.findall(r"^```python\n(.*?)^```", publish(folder, REPO, dry_run=True).card, re.S | re.M)
    return run_snippet(code.rpartition("\n\n\n")[0].replace(REPO, str(folder)))


def against_library(model: str, task: str | None, names: dict[str, Any]) -> str:
    import sentence_transformers
    import transformers

    _, queries, passages = map(list, zip(*read_examples(None), strict=True))
    if task == "embedding":
        texts = [*queries, *passages, " ".join(passages)]
        wanted = sentence_transformers.SentenceTransformer(model, device="cpu").encode_document(texts)
        got = np.concatenate(
            [names["embed"](texts[at : at + 8], names["DOCUMENT"]) for at in range(0, len(texts), 8)]
        )
        ours, theirs = (
            x.astype(float) / np.linalg.norm(x.astype(float), axis=1)[:, None] for x in (got, wanted)
        )
        return f"worst cosine 1 - {1 - (ours * theirs).sum(1).min():.0e}"
    if task == "reranking":
        wanted = sentence_transformers.CrossEncoder(model, device="cpu").predict(
            [(queries[0], x) for x in passages]
        )
        error = np.abs(np.array(names["rerank"](queries[0], passages)) - wanted).max()
        return f"scores within {error / np.abs(wanted).max():.0e} of the largest"
    recognizer = transformers.pipeline("automatic-speech-recognition", model, device="cpu")
    counts = np.zeros(2, int)
    for _, samples in read_clips(None, 30 * RATE):
        wanted = recognizer(samples.copy(), return_timestamps=True, generate_kwargs={"num_beams": 1})["text"]
        counts += word_errors(names["transcribe"](samples).text, wanted)
    return f"{counts[0]} of {counts[1]} words differ"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text")
    arguments = parser.parse_intermixed_args()
    print("| Model | Weights | Loss | Grade | Further figures |\n|---|---|---|---|---|")
    for model in arguments.models:
        name = model.rpartition("/")[2]
        folder, start = arguments.work / name / "float32", time.monotonic()
        command = [
            sys.executable,
            "-m",
            "mlx_assay",
            "convert",
            model,
            "--dtype",
            "float32",
            "-o",
            str(folder),
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds, report = time.monotonic() - start, read_report(folder)
        assert report
        with quick_on_cpu():
            found = against_library(model, report.task, by_card(folder))
        loss = f"{report.graded_loss:.2g}"
        print(
            f"| {name} | float32 | {loss} | {report.grade} | {found}; made and verified in {seconds:.0f} s |"
        )
        for label, options in WIDTHS.items():
            folder = convert(model, folder.with_name(re.sub(r"\W+", "-", label)), **options).folder
            report = verify(folder, text=None if report.task == "speech" else arguments.text)
            figures = ", ".join(f"{key} {value:.5g}" for key, value in report.figures.items())
            grade = report.grade if report.passed else "failed"
            print(f"| | {label} | {report.graded_loss:.2g} | {grade} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
