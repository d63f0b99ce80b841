"""Whether the aids to choosing a folder hold on real models.

python -m benchmarks.parity.choosing WORK advice [MODEL...]   each piece of advice, beside its own folder
python -m benchmarks.parity.choosing WORK goals [MODEL...]    each goal, beside a folder 5% smaller
python -m benchmarks.parity.choosing WORK behaviour           float32, and 8, 4 and 3 bits
python -m benchmarks.parity.choosing WORK set                 --bits 4,6,8 beside three commands
"""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from unittest import mock

from benchmarks.speed.conversion import measure
from mlx_assay.cli import cli
from mlx_assay.convert import convert
from mlx_assay.convert.record import read_record
from mlx_assay.verify import verify
from mlx_assay.verify.api import measure_loss
from mlx_assay.verify.checks import loss
from mlx_assay.workflow import FolderSpec, make_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADVISED = ["openai-community/gpt2", "EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m", SMOL]


def kl_of(folder: Path) -> float | None:
    return measure_loss(folder, text=None, image=None, trust_remote_code=False)


def advice(work: Path, models: list[str]) -> None:
    for model in models or ADVISED:
        root, spent, advise = work / model.rpartition("/")[2], [0.0], loss.advise

        def timed(*arguments: object, advise=advise, spent=spent) -> object:  # noqa: ANN001
            start, result = perf_counter(), advise(*arguments)
            spent[0] = perf_counter() - start
            return result

        folder, start = convert(model, root / "4bit", bits=4).folder, perf_counter()
        with mock.patch.object(loss, "advise", timed):
            report = verify(folder)
        rest = perf_counter() - start - spent[0]
        shares = ", ".join(f"{part.name} {part.share:.0%}" for part in report.loss_shares)
        print(
            f"{model}: KL {report.graded_loss}; {shares}; advice adds {spent[0] / rest:.0%} to {rest:.0f} s"
        )
        for each in report.advice:
            better = root / "".join(each.flags).strip("-")
            cli(["convert", model, *each.flags, "-o", str(better), "--no-verify"], standalone_mode=False)
            size = sum(file.stat().st_size for file in better.glob("*.safetensors"))
            print(
                f"  {shlex.join(each.flags)}: {each.words}; run {kl_of(better):.3g}; "
                f"size {size / each.bytes:.3f}",
                flush=True,
            )


def goals(work: Path, models: list[str]) -> None:
    for model in models or (SMOL, "distilbert/distilgpt2"):
        for goal in (0.01, 0.05, 0.2):
            folder = work / f"{model.rpartition('/')[2]}-kl{goal}"
            report = make_folder(model, folder, FolderSpec.of({}, goal)).report
            dtype = read_record(folder).options["dtype"]
            smaller = convert(
                model, f"{folder}-smaller", max_size=int(0.95 * report.bytes), dtype=dtype
            ).folder
            print(
                f"{folder.name}: {report.bytes / 1e6:.1f} MB, passed {report.passed}, "
                f"KL {report.graded_loss:.3g}; 5% smaller: {kl_of(smaller):.3g}",
                flush=True,
            )


def behaviour(work: Path, models: list[str]) -> None:
    [model] = models or [SMOL]
    for options in ({"dtype": "float32"}, {"bits": 8}, {"bits": 4}, {"bits": 3}):
        folder = convert(model, work / f"behaviour-{next(iter(options.values()))}", **options).folder
        start, report = perf_counter(), verify(folder, behaviour=True)
        print(f"{folder.name}: {perf_counter() - start:.0f} s")
        for skill in report.behaviour.values():
            print(f"  {skill.words}: {skill.result}; the source {skill.source}", flush=True)


@contextmanager
def _empty_cache() -> Iterator[None]:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        yield


def one_set(work: Path, models: list[str]) -> None:
    [model] = models or [SMOL]
    command, widths = [sys.executable, "-m", "mlx_assay", "convert", model, "--bits"], ("4", "6", "8")
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as root:
        with _empty_cache():
            together, _ = measure([*command, ",".join(widths), "-o", f"{root}/set"])
        with _empty_cache():
            apart = [measure([*command, bits, "-o", f"{root}/{bits}"])[0] for bits in widths]
        same = [
            read_record(Path(root, bits)).tensors
            == read_record(next(Path(root, "set").glob(f"*-{bits}bit"))).tensors
            for bits in widths
        ]
    listed = " + ".join(f"{seconds:.0f}" for seconds in apart)
    print(f"set {together:.0f} s; apart {listed} s: {together / sum(apart):.2f}; same tensors {all(same)}")


def main() -> None:
    parts = {"advice": advice, "goals": goals, "behaviour": behaviour, "set": one_set}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    parts[args.part](args.work, args.models)


if __name__ == "__main__":
    main()
