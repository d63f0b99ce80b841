"""Compare several folders of one source, against a single pass of the reference."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from pydantic import BaseModel

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.source import Source
from mlx_assay.disk import write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.metrics import interval
from mlx_assay.reference.cache import reference_cache
from mlx_assay.verify.api import as_path, check_writable, checked_settings, examine, open_folder
from mlx_assay.verify.harness.pair import named_source, open_pair
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.identity import source_stamp
from mlx_assay.verify.report.schema import FORMAT, NOISE_KL, Report, SourceName, VerifySettings, read_report
from mlx_assay.verify.tasks.checks import open_context


class ComparedFolder(BaseModel):
    name: str
    bytes: int
    bits_per_weight: float | None
    conversion_passed: bool
    verdict: str
    kl: float | None = None
    kl_interval: tuple[float, float] | None = None
    top1: float | None = None
    ppl: float | None = None
    best: bool = False
    """No other sound folder is both as small and as close to the source."""


class Difference(BaseModel):
    """How much lower one folder's KL is than another's, with its paired 95% interval."""

    closer: str
    further: str
    difference: float
    interval: tuple[float, float]
    real: bool


class Comparison(BaseModel):
    format: int = 1
    source: SourceName
    folders: list[ComparedFolder]
    pairs: list[Difference]
    measure: str = "KL"
    """The task's loss, which each `kl` holds."""


def compare(
    folders: Sequence[str | Path],
    *,
    source: str | Path | None = None,
    revision: str | None = None,
    text: str | Path | None = None,
    image: str | Path | None = None,
    audio: str | Path | None = None,
    output: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    """Rank folders or Hub repos of one source by size and KL. Nothing is written but the page `output`."""
    if not folders:
        raise InputError("Give at least one folder to compare.")
    if page := as_path(output):
        if page.is_dir():
            raise InputError(f"{output} is a folder. Give -o a file, such as compare.html.")
        check_writable(page.parent)
    settings = checked_settings(None, None, text, image, audio=audio)
    options = ProbeOptions(
        as_path(text),
        as_path(image),
        trust_remote_code=trust_remote_code,
        advises=False,
        audio=as_path(audio),
    )
    opened = [open_folder(folder) for folder in folders]
    files = open_source(*_common_source(opened, source, revision))
    reports: dict[str, Report] = {}
    with reference_cache() as cache:
        for number, folder in enumerate(opened, 1):
            notice(f"Folder {number} of {len(opened)}: {folder.source.id}")
            report = _own_report(folder, files, settings) or examine(
                open_context(open_pair(folder, files), cache, options, settings)
            )
            reports[f"{report.name} ({number})" if report.name in reports else report.name] = report

    rows = sorted((_row(name, report) for name, report in reports.items()), key=lambda row: row.bytes)
    sound = {row.name: (row.bytes, row.kl) for row in rows if row.conversion_passed and row.kl is not None}
    for row in rows:
        if own := sound.get(row.name):
            row.best = not any(_beats(other, own) for other in sound.values())
    ranked = sorted(sound, key=lambda name: sound[name][1])
    pairs = [pair for names in combinations(ranked, 2) if (pair := _pair(reports, *names))]
    comparison = Comparison(source=report.source, folders=rows, pairs=pairs, measure=report.kind.loss)
    if page:
        write_whole(page, _render(comparison))
    return comparison


def _common_source(
    folders: list[Checkpoint], source: str | Path | None, revision: str | None
) -> tuple[str | Path, str | None]:
    named: dict[str | Path, str | None] = {}
    for folder in folders:
        try:
            name, commit = named_source(folder, source, revision)
            named[name] = named.get(name) or commit
        except InputError:
            if folder is folders[-1] and not named:
                raise
    if len(named) > 1:
        raise InputError(f"The folders come from {' and '.join(map(str, named))}. Choose one with --source.")
    return named.popitem()


def _own_report(folder: Checkpoint, source: Source, settings: VerifySettings) -> Report | None:
    """A local folder's report, if this run would only repeat it."""
    path = Path(folder.source.id)
    try:
        report = read_report(path) if path.is_absolute() else None
    except InputError:
        return None
    if report is None or report.source != SourceName.of(source.id, source.revision):
        return None
    # A local source is known by its name alone, so it must be the same folder, and untouched since.
    if report.source.revision is None and report.source_stamp != source_stamp(source.id):
        return None
    same = all(
        getattr(report.settings, name) == getattr(settings, name) for name in ("text", "image", "audio")
    )
    is_current = (
        report.format == FORMAT
        and report.versions.get("mlx-assay") == __version__
        and not report.changed_files(path)
    )
    return report.model_copy(update={"name": path.name}) if same and is_current else None


def _row(name: str, report: Report) -> ComparedFolder:
    row = ComparedFolder(
        name=name,
        bytes=report.bytes,
        bits_per_weight=report.bits_per_weight,
        conversion_passed=report.conversion.passed,
        verdict=report.verdict,
    )
    if loss := report.loss:
        row.kl, row.kl_interval, row.top1, row.ppl = loss.kl, loss.kl_interval, loss.top1, loss.ppl
    elif report.as_run and report.as_run.kl > NOISE_KL:
        row.kl, row.top1 = report.as_run.kl, report.as_run.top1
        row.kl_interval = (row.kl, row.kl)
    elif report.conversion.passed and report.conversion.weights == "exact":
        row.kl, row.kl_interval, row.top1 = 0.0, (0.0, 0.0), 1.0
    return row


def _pair(reports: dict[str, Report], closer: str, further: str) -> Difference | None:
    """None unless both were measured on the same runs of text, as a capped context can prevent."""
    near, far = reports[closer].loss, reports[further].loss
    if far is None or len(far.blocks) < 2:
        return None
    # A folder that holds the source's very weights has no runs of text, only the mean that its dtype loses.
    exact = reports[closer].as_run
    mean = near.kl if near else exact.kl if exact else 0.0
    blocks = near.blocks if near else [(tokens, mean) for tokens, _ in far.blocks]
    if [tokens for tokens, _ in blocks] != [tokens for tokens, _ in far.blocks]:
        return None
    low, high = interval([(tokens, b - a) for (tokens, a), (_, b) in zip(blocks, far.blocks, strict=True)])
    difference = far.kl - mean
    return Difference(
        closer=closer, further=further, difference=difference, interval=(low, high), real=low > 0
    )


def _beats(one: tuple[int, float], other: tuple[int, float]) -> bool:
    """Each is a size and a KL. Sizes within 0.1% count as equal, since the files' headers differ by that."""
    if one[1] == other[1]:
        return one[0] < other[0]
    return one[1] < other[1] and one[0] <= 1.001 * other[0]


def _render(comparison: Comparison) -> str:
    from mlx_assay.verify.report.page import render_template

    points = [
        (number, row.bytes / 1e6, row.kl, row.kl_interval, row.best)
        for number, row in enumerate(comparison.folders, 1)
        if row.kl is not None
    ]
    return render_template("comparison.html", comparison=comparison, points=points)
