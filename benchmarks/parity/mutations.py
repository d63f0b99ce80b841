"""Of the random edits of a sound folder that change what stock mlx-lm does, how many does `verify` catch?

python -m benchmarks.parity.mutations WORK [--seeds FIRST STOP] [--seconds S] [--keep] [--no-verify]

The sweep knows nothing of the checks. A seed fixes the family, the form, whether conversion.json stays, and
the edit. Results are added to WORK/results.jsonl, so a run goes on where the last one stopped. Use a new WORK
after a change to mlx-assay.
"""

import argparse
import contextlib
import hashlib
import io
import json
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)
from benchmarks.parity.mutants import edits, stock
from benchmarks.parity.mutants.parents import FAMILIES, FORMS, parent
from mlx_assay.errors import InputError
from mlx_assay.verify import CheckCouldNotRun, verify

RECORD = "conversion.json"
EDITS = {"tensor": edits.edit_tensor, "JSON": edits.edit_json, "template": edits.edit_template}
SHARES = (0.45, 0.4, 0.15)
OTHERS_VERIFIED = 0.02
"""The share of the mutants that do not matter which `verify` sees too."""
CAUGHT = ("failed", "refused", "error")
WAITING = "not verified yet"
Row = dict[str, Any]


def outcome(folder: Path, source: Path) -> Row:
    try:
        report = verify(folder, source=source)
    except CheckCouldNotRun as error:
        return {"outcome": "error", "said": str(error)}
    except InputError as error:
        return {"outcome": "refused", "said": str(error)}
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in tokenizers is no Exception.
        return {"outcome": "error", "said": f"A traceback: {error!r}"}
    return {"outcome": "passed" if report.passed else "failed", "said": report.verdict}


def copy_of(work: Path, row: Row) -> Path:
    folder = work / str(row["id"])
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(parent(work, row["family"], row["form"]), folder)
    if not row["record"]:
        (folder / RECORD).unlink()
    return folder


@cache
def observed(folder: Path) -> dict[str, Any]:
    seen = stock.observe(folder)
    assert seen and all(value is not None and len(value) for value in seen.values()), f"{folder} is broken"
    return seen


def digest(folder: Path) -> str:
    """Of all that mlx-lm may read."""
    paths = [path for path in sorted(folder.iterdir()) if path.name != RECORD]
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in paths)).hexdigest()[:16]


def try_parent(work: Path, family: str, form: str, record: bool) -> Iterator[Row]:
    """A sweep shows nothing unless the parents pass."""
    row = {"id": f"parent-{family}-{form}-{record}", "family": family, "form": form, "record": record}
    yield row | outcome(copy_of(work, row), work / family)


def try_mutant(work: Path, seed: int, earlier: Row, verifies: bool) -> Iterator[Row]:
    """The row so far, before each step that could end the process. The last row of a seed counts."""
    random = Random(seed)
    family, form, [kind] = (
        random.choice(list(FAMILIES)),
        random.choice(FORMS),
        random.choices([*EDITS], SHARES),
    )
    row = {"id": seed, "family": family, "form": form, "record": random.random() < 0.5, "kind": kind}
    is_sampled, folder = random.random() < OTHERS_VERIFIED, copy_of(work, row)
    row |= {"edit": EDITS[kind](folder, random), "digest": digest(folder)}
    if earlier.get("digest") == row["digest"]:
        row["differences"] = earlier["differences"]
    else:
        yield row | {"differences": [], "outcome": "crashed in mlx-lm"}
        seen = stock.observe(folder, row["edit"])
        row["differences"] = stock.differences(observed(parent(work, family, form)), seen)
    if row["differences"] or is_sampled:
        yield row | {"outcome": "crashed"}
        row |= outcome(folder, work / family) if verifies else {"outcome": WAITING}
    yield row


def read_results(path: Path) -> dict[int | str, Row]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {row["id"]: row for row in map(json.loads, lines)}


def sweep(work: Path, seeds: range, seconds: float, *, keeps: bool, verifies: bool) -> None:
    results, deadline = work / "results.jsonl", time.monotonic() + seconds
    done, parents = read_results(results), product(FAMILIES, FORMS, (True, False)) if verifies else ()
    trials = {"parent-{}-{}-{}".format(*each): try_parent(work, *each) for each in parents}
    trials |= {seed: try_mutant(work, seed, done.get(seed, {}), verifies) for seed in seeds}
    for name, trial in trials.items():
        if time.monotonic() > deadline:
            break
        is_done = name in done and not (verifies and done[name].get("outcome") == WAITING)
        if is_done and not (keeps and name in seeds):
            continue
        for row in trial:
            with results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        if not keeps:
            shutil.rmtree(work / str(name))


def summarize(results: dict[int | str, Row], seeds: range) -> None:
    parents = [row for row in results.values() if "edit" not in row]
    rows = [results[seed] for seed in seeds if seed in results]
    distinct = list({(row["digest"], row["record"]): row for row in rows}.values())
    matter = [row for row in distinct if row["differences"]]
    others = Counter(row["outcome"] for row in distinct if "outcome" in row and not row["differences"])
    print(f"{sum(row['outcome'] == 'passed' for row in parents)} of {len(parents)} parents pass.")
    print(f"{len(rows)} seeds gave {len(distinct)} distinct mutants, of which {len(matter)} matter.")
    if waiting := sum(row["outcome"] == WAITING for row in matter):
        print(f"{waiting} of those are {WAITING}, and count as not caught.")
    print(f"A sample of the others: {dict(others)}\n")
    groups = {"All": matter} | {kind: [row for row in matter if row["kind"] == kind] for kind in EDITS}
    groups["Those that load and run"] = [row for row in matter if "does not" not in row["differences"][0]]
    for form, record in product(FORMS, (True, False)):
        chosen = [row for row in matter if (row["form"], row["record"]) == (form, record)]
        groups[f"{form}, {'with' if record else 'without'} {RECORD}"] = chosen
    print("| Mutants | Matter | Failed | Refused | Check error | Passed | Caught |\n|---|" + "---|" * 6)
    for name, group in groups.items():
        counts = Counter(row["outcome"] for row in group)
        share = sum(counts[each] for each in CAUGHT) / max(len(group), 1)
        cells = [name, len(group), *(counts[each] for each in (*CAUGHT, "passed")), f"{share:.1%}"]
        print("|", " | ".join(map(str, cells)), "|")
    for row in parents:
        if row["outcome"] != "passed":
            print(f"\n{row['id']} {row['outcome']}: {row['said']}")
    for row in sorted(matter, key=lambda row: row["outcome"]):
        if row["outcome"] not in ("failed", WAITING):
            where = f"{row['family']}, {row['form']}, {'with' if row['record'] else 'no'} record"
            print(f"\n{row['outcome']}, seed {row['id']} ({where}): {row['edit']}")
            print(f"  mlx-lm: {', '.join(row['differences'])}\n  verify: {row.get('said', '')[:300]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", nargs=2, type=int, default=[10_000, 11_720], metavar=("FIRST", "STOP"))
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no mutant after this long")
    parser.add_argument("--keep", action="store_true", help="run these seeds again, and leave them in WORK")
    parser.add_argument("--no-verify", action="store_true", help="only find out which mutants matter")
    args = parser.parse_args()
    work, seeds = args.work.resolve(), range(*args.seeds)
    work.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(work / "cache")
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        sweep(work, seeds, args.seconds, keeps=args.keep, verifies=not args.no_verify)
    summarize(read_results(work / "results.jsonl"), seeds)


if __name__ == "__main__":
    main()
