"""Publish one folder: apply the gate, gather its files, write its card, and upload them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.companions import is_companion
from mlx_assay.checkpoint.formats.sentence import with_task
from mlx_assay.convert.options import NO_ADAPTER
from mlx_assay.convert.record import read_record
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.macos import awake
from mlx_assay.publish.card import (
    CARD,
    Card,
    CardFacts,
    Sibling,
    inherited_metadata,
    own_card,
    parity_plot,
    validate_card,
    write_card,
)
from mlx_assay.publish.contents import Contents, gather
from mlx_assay.publish.gate import current_report, passing_report
from mlx_assay.publish.names import PLOT
from mlx_assay.publish.repo import OtherModel, Remote, check_access, readable_repo, repo_name, retried
from mlx_assay.publish.upload import File, Upload
from mlx_assay.verify.report.schema import SourceName, file_hashes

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
    deleted: list[str] | None = None
    """The repo's files that go, or would. None if a dry run found no repo that it could read."""


@awake()
def publish(
    folder: str | Path,
    repo: str,
    *,
    public: bool = False,
    pull_request: bool = False,
    dry_run: bool = False,
    source: str | Path | None = None,
    override_gate: bool = False,
    siblings: Sequence[Sibling] | None = None,
) -> Publication:
    """Make a Hub repo hold this folder, in one commit. It raises CheckFailed unless the folder passes.

    `source` is what the folder must have passed against. By default it is the one that the folder names.
    `siblings` are the folders of its set. Without them, the card keeps the links that it has.
    """
    folder = user_path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that `mlx-assay convert` wrote.")
    [repo] = [repo_name(repo)] if dry_run else check_access(repo, pull_request=pull_request)
    remote = readable_repo(repo) if dry_run else None
    checkpoint = open_checkpoint(folder)
    if not checkpoint.is_mlx:
        raise InputError(f"{folder} is not an MLX folder. Run `mlx-assay convert` on it first.")
    if record := read_record(folder):
        _refuse_own_source(remote.repo if remote else repo, SourceName.of(record.source, record.revision))
    report = None if override_gate else passing_report(folder, source)
    hashes = report.files if report else file_hashes(checkpoint.source)
    report = report or current_report(folder, hashes, source)
    if report:
        _refuse_own_source(remote.repo if remote else repo, report.source)
    local = user_path(source).absolute() if source else Path(record.source) if record else None
    contents = gather(checkpoint, hashes, report, local)
    files = contents.files | _card_files(checkpoint, contents, repo, local, dry_run, siblings)
    for name, file in files.items():
        if isinstance(file.content, bytes):
            contents.paths.refuse_leak(name, file.content)
    if strays := [name for name in checkpoint.source.files if name not in files and name[0] != "."]:
        notice(f"Left out: {', '.join(strays)}")

    sizes, card = {name: files[name].size for name in sorted(files)}, files[CARD].read().decode()
    if dry_run:
        return Publication(repo, None, None, sizes, card, _deletions(remote, files))
    validate_card(card)
    upload = Upload(repo, files, _MESSAGE, public, pull_request)
    commit, url = upload.send()
    return Publication(repo, url, commit, sizes, card, sorted(upload.deleted))


def _refuse_own_source(repo: str, origin: SourceName) -> None:
    """Even an MLX source would be lost. The Hub takes an id in any letter case."""
    if origin.revision and origin.id.lower() == repo.lower():
        raise OtherModel(repo, "holds the model that this folder was made from")


def _deletions(remote: Remote | None, files: dict[str, File]) -> list[str] | None:
    with suppress(InputError):
        if remote:
            stale = retried(lambda: remote.stale(files), f"reading {remote.repo}", retries=0)
            remote.warn_of_strays(files)
            return stale
    return None


def _card_files(
    checkpoint: Checkpoint,
    contents: Contents,
    repo: str,
    local: Path | None,
    dry_run: bool,
    siblings: Sequence[Sibling] | None,
) -> dict[str, File]:
    """The card, its plot, and the licence file that it links to."""
    folder, report = Path(checkpoint.source.id), contents.report
    record, checkpoint = read_record(folder), with_task(checkpoint, report.task if report else None)
    origin = report.source if report else SourceName.of(record.source, record.revision) if record else None
    inherited = inherited_metadata(local, origin, may_be_offline=dry_run)
    plot = parity_plot(report) if report else None
    has_adapter = record is not None and record.options.get("adapter") not in (None, NO_ADAPTER)
    facts = CardFacts(repo, checkpoint, contents, origin, inherited, has_adapter, plot is not None, siblings)
    card = write_card(facts, own_card(folder, None if dry_run else repo))
    files = {CARD: File.of(card.encode())} | ({PLOT: File.of(plot)} if plot else {})
    link = str(Card.parse(card, CARD).metadata.get("license_link")).removeprefix("./")
    if link in checkpoint.source.files and is_companion(link) and link not in contents.files:
        files[link] = File.of((folder / link).read_bytes())
    return files
