"""Publishing to the Hub, behind the parity gate."""

from dataclasses import dataclass
from pathlib import Path

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.convert.record import read_record
from mlx_assay.errors import InputError
from mlx_assay.progress import notice
from mlx_assay.publish.access import check_access, repo_name
from mlx_assay.publish.card import CardFacts, write_card
from mlx_assay.publish.contents import PLOT, Contents, belongs_to_a_model, gather
from mlx_assay.publish.gate import current_report, passing_report
from mlx_assay.publish.metadata import CARD, inherited_metadata, own_card, validate_card
from mlx_assay.publish.plot import parity_plot
from mlx_assay.publish.upload import File, Upload
from mlx_assay.verify.report import Origin, file_hashes

__all__ = ["Publication", "publish"]

_MESSAGE = "Upload the MLX model and its parity report"


@dataclass(frozen=True)
class Publication:
    repo: str
    url: str | None
    """The repo's page, or the pull request's. None for a dry run."""
    commit: str | None
    files: dict[str, int]
    """Sizes by name."""
    card: str


def publish(
    folder: str | Path,
    repo: str,
    *,
    public: bool = False,
    pull_request: bool = False,
    dry_run: bool = False,
    source: str | Path | None = None,
    override_gate: bool = False,
) -> Publication:
    """Make a Hub repo hold this folder, in one commit. It raises CheckFailed unless the folder passes.

    `source` is what to verify against, for a folder that does not name it.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that `mlx-assay convert` wrote.")
    [repo] = [repo_name(repo)] if dry_run else check_access(repo, pull_request=pull_request)
    checkpoint = open_checkpoint(folder)
    if not checkpoint.is_mlx:
        raise InputError(f"{folder} is not an MLX folder. Run `mlx-assay convert` on it first.")
    report = None if override_gate else passing_report(folder, source)
    hashes = report.files if report else file_hashes(checkpoint.source)
    contents = gather(checkpoint, hashes, report or current_report(folder, hashes))
    files = contents.files | _card_and_plot(checkpoint, contents, repo, source, dry_run)
    for name, file in files.items():
        if isinstance(file.content, bytes):
            contents.paths.refuse_leak(name, file.content)
    if strays := [name for name in checkpoint.source.files if name not in files and name[0] != "."]:
        notice(f"Left out: {', '.join(strays)}")

    sizes, card = {name: files[name].size for name in sorted(files)}, files[CARD].read().decode()
    if dry_run:
        return Publication(repo, None, None, sizes, card)
    validate_card(card)
    commit, url = Upload(repo, files, belongs_to_a_model, _MESSAGE, public, pull_request).send()
    return Publication(repo, url, commit, sizes, card)


def _card_and_plot(
    checkpoint: Checkpoint, contents: Contents, repo: str, source: str | Path | None, dry_run: bool
) -> dict[str, File]:
    folder, report = Path(checkpoint.source.id), contents.report
    record = read_record(folder)
    origin = report.source if report else Origin.of(record.source, record.revision) if record else None
    local = Path(source).expanduser().absolute() if source else Path(record.source) if record else None
    inherited = inherited_metadata(local, origin, may_be_offline=dry_run)
    plot = parity_plot(report) if report else None
    has_adapter = bool(record and record.options.get("adapter"))
    facts = CardFacts(repo, checkpoint, contents, origin, inherited, has_adapter, plot is not None)
    card = write_card(facts, own_card(folder, None if dry_run else repo))
    return {CARD: File.of(card.encode())} | ({PLOT: File.of(plot)} if plot else {})
