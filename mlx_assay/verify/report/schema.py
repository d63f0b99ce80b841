"""`parity.json`: what a verification found, and the files that it holds for."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from mlx_assay.checkpoint.companions import is_companion
from mlx_assay.checkpoint.formats.sentence import is_dense_file
from mlx_assay.checkpoint.source import FolderSource, Source, is_draft_file
from mlx_assay.checkpoint.text import check_format, read_json
from mlx_assay.convert.record import RECORD, SENSITIVITY, file_sha256
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.profile.loss import KVLoss
from mlx_assay.quantize.kv.setting import PROFILE
from mlx_assay.tasks.task import TEXT, Grade, Task, TaskName, task_named
from mlx_assay.transforms.basis import BASIS

REPORT = "parity.json"
PAGE = "parity.html"
FORMAT = 2
DEFAULT_MAX_KL, FLOAT_MAX_KL, GRADES = TEXT.limit, TEXT.float_limit, TEXT.grades
NEVER_RUN = ("swift", "mlx-whisper")
"""Runtimes that are judged by what their loaders read."""
NOISE_KL = 1e-6
"""float32's own rounding stays below this."""
_HUB_CACHE_FOLDER = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")


class SourceName(BaseModel):
    id: str
    """A Hub id, or a local folder's name without its path."""
    revision: str | None

    @classmethod
    def of(cls, source: str, revision: str | None) -> "SourceName":
        """Reports get uploaded, so a local path is cut down to its last name."""
        if cached := _HUB_CACHE_FOLDER.fullmatch(source):
            return cls(id=f"{cached[1]}/{cached[2]}", revision=cached[3])
        return cls(id=Path(source).name if Path(source).is_absolute() else source, revision=revision)

    @property
    def repo(self) -> str:
        """A Hub source's id without any subfolder."""
        return "/".join(self.id.split("/")[:2])


class GivenFile(BaseModel):
    name: str
    sha256: str


class VerifySettings(BaseModel):
    max_kl: float = DEFAULT_MAX_KL
    max_kl_given: bool = False
    kv_bits: int | None = None
    text: GivenFile | None = None
    image: GivenFile | None = None
    long: bool = False
    behaviour: bool = False
    audio: GivenFile | None = None

    @property
    def has_own_limit(self) -> bool:
        """Whether the user set `max_kl`. Format 1 shows that only by the value."""
        return self.max_kl_given or self.max_kl != DEFAULT_MAX_KL


class ConversionResult(BaseModel):
    passed: bool
    max_abs_error: float | None
    """The largest error of a float32 logit, with the source's weights. None if no logit was finite."""
    weights: Literal["exact", "rounded", "calibrated", "wrong"] | None = None


class Divergence(BaseModel):
    layer: int | None
    module: str
    cause: str
    kind: str
    """The cause in one word, for programs. It is `unknown` if no tested cause explains the fault."""


class StoredFinding(BaseModel):
    """A finding as a report keeps it: its place as `name`, and its cause as `detail`."""

    name: str
    status: Literal["passed", "failed", "warning", "skipped"]
    detail: str


class Slice(BaseModel):
    name: str
    tokens: int
    kl: float
    top1: float


class TokenChoice(BaseModel):
    token: str
    probability: float


class WorstToken(BaseModel):
    kind: str
    position: int
    context: str
    kl: float
    reference: list[TokenChoice]
    model: list[TokenChoice]


class Loss(BaseModel):
    passed: bool
    tokens: int
    kl: float
    kl_interval: tuple[float, float]
    kl_median: float
    kl_p99: float
    kl_max: float
    top1: float
    top5: float
    """How often the reference's first choice is among the model's first five."""
    ppl: float | None
    reference_ppl: float | None
    by_kind: list[Slice]
    by_position: list[Slice]
    histogram: dict[str, int]
    """Tokens by the lower edge of their KL's bin, three bins a decade. The first takes all below it."""
    blocks: list[tuple[int, float]]
    """The tokens and the mean KL of each run of text. Intervals resample these."""
    worst: list[WorstToken]


class Greedy(BaseModel):
    prompt: str
    tokens: int
    departs_at: int | None
    shared: str
    reference: str | None
    model: str | None


class LayerError(BaseModel):
    """Relative errors of a layer's output, each the median over tokens."""

    layer: int
    conversion: float | None
    """With the source's weights, so without rounding."""
    alone: float | None
    """With the folder's weights, and fed the reference's input."""
    accumulated: float | None
    experts_changed: float | None = None


class ModuleWidth(BaseModel):
    module: str
    layer: int | None
    width: str
    bits: float
    bytes: int
    kl: float | None = None
    """If a budget chose the width: the KL that it expected this module to add."""
    kl_at_4_bits: float | None = None


class RuntimeVerdict(BaseModel):
    status: Literal["passed", "failed", "warning", "skipped"]
    detail: str

    @property
    def is_right(self) -> bool:
        return self.status in ("passed", "warning")


class AsRun(BaseModel):
    """The stock runtime, in the folder's dtype, against the float32 source."""

    kl: float
    top1: float


class Advice(BaseModel):
    flags: list[str]
    """`mlx-assay convert SOURCE *flags` makes this folder."""
    kl: float
    bytes: int
    estimated: bool = False
    """True for calibration, which is too slow to try. Else the KL was measured."""
    measure: str = "KL"

    @property
    def words(self) -> str:
        figure = f"about {self.kl:.2g}, estimated" if self.estimated else f"{self.kl:.2g}, measured"
        return f"{self.measure} {figure}"


class LossShare(BaseModel):
    name: str
    share: float
    modules: list[str]


class Rate(BaseModel):
    passed: int
    rate: float
    interval: tuple[float, float]
    """Wilson's, at 95%."""

    def __str__(self) -> str:
        return f"{self.rate:.0%} ({self.interval[0]:.0%} to {self.interval[1]:.0%})"


class Skill(BaseModel):
    """One row of `verify --behaviour`."""

    words: str
    trials: int
    source: Rate | None = None
    folder: Rate | None = None
    not_measured: str | None = None
    """The reason, if there is no figure for the folder."""
    parts: dict[str, tuple[int, int, int]] = {}
    """By round or by depth: the trials, and those that the source and the folder passed."""

    @property
    def result(self) -> str:
        return str(self.folder) if self.folder else f"not measured: {self.not_measured}"


class Report(BaseModel):
    format: int = FORMAT
    passed: bool
    verdict: str
    name: str
    source: SourceName
    source_stamp: str | None = None
    """Tells a local source from another of the same name."""
    source_is_copy: bool | None = None
    """Whether the source holds the folder's own weights. None in a report that did not look."""
    files: dict[str, str]
    bytes: int
    bits_per_weight: float | None = None
    settings: VerifySettings = VerifySettings()
    conversion: ConversionResult
    quantization: Loss | None = None
    rounding: Loss | None = None
    """In place of `quantization`, for floats that are narrower than the source's."""
    kv: KVLoss | None = None
    first_divergence: Divergence | None = None
    warnings: list[str] = []
    checks: list[StoredFinding] = []
    greedy: list[Greedy] = []
    experts_changed: float | None = None
    layers: list[LayerError] = []
    widths: list[ModuleWidth] = []
    versions: dict[str, str] = {}

    # Format 1 has none of these.
    task: TaskName | None = None
    grade: Grade | None = None
    runtimes: dict[str, RuntimeVerdict] = {}
    as_run: AsRun | None = None
    kl_limit: float | None = None
    """The limit that the loss was held to: `settings.max_kl`, or the default for floats."""
    advice: list[Advice] = []
    loss_shares: list[LossShare] = []
    draft_agreement: float | None = None
    """The share of positions at which the folder's draft head drafts the token that the source's does."""
    behaviour: dict[str, Skill] | None = None
    figures: dict[str, float] = {}
    """The further measures of the task, as it is run."""

    @property
    def kind(self) -> Task:
        return task_named(self.task)

    @property
    def shown_figures(self) -> dict[str, str]:
        """By their labels."""
        known = ((name, *self.kind.figures[name]) for name in self.figures if name in self.kind.figures)
        return {label: format(self.figures[name], spec) for name, label, spec in known}

    @property
    def limit(self) -> float:
        return self.settings.max_kl if self.kl_limit is None else self.kl_limit

    @property
    def stock_runtimes(self) -> dict[str, RuntimeVerdict]:
        """Those that were run on the folder."""
        others = ("mlx-assay", *NEVER_RUN)
        return {
            name: each
            for name, each in self.runtimes.items()
            if name not in others and each.status != "skipped"
        }

    @property
    def loss(self) -> Loss | None:
        return self.quantization or self.rounding

    @property
    def graded_loss(self) -> float | None:
        """The figure that the grade is of."""
        measured = self.as_run or self.loss
        return measured.kl if measured else None

    @property
    def is_good(self) -> bool:
        """Whether it is shown in green."""
        return self.passed and self.grade in ("excellent", "good")

    @property
    def grade_words(self) -> str | None:
        """None if the conversion is wrong, since the grade then says nothing."""
        if not (self.grade and self.conversion.passed):
            return None
        return self.kind.meanings[self.grade]

    def changed_files(self, folder: Path) -> list[str]:
        """The files that affect the model and were changed, added or removed since this report."""
        now = file_hashes(FolderSource(folder))
        return sorted(name for name in now | self.files if now.get(name) != self.files.get(name))


def is_within(kl: float, limit: float) -> bool:
    return kl <= max(limit, NOISE_KL)


def read_report(folder: str | Path) -> Report | None:
    """None for a folder that was never verified."""
    path = user_path(folder) / REPORT
    if not path.is_file():
        return None
    values = read_json(path)
    check_format(values.get("format"), FORMAT, path)
    try:
        return Report.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Run `mlx-assay verify` again.") from error


def is_model_file(name: str) -> bool:
    """Whether a runtime or an adapter may need it: weights, settings, tokenizer, templates and licence."""
    is_read = name.endswith((".safetensors", ".json")) and "/" not in name and name[0] != "."
    return (
        (is_read and name not in (REPORT, RECORD, PROFILE, SENSITIVITY))
        or is_companion(name)
        or is_draft_file(name)
        or is_dense_file(name)
        or name == BASIS
    )


def file_hashes(source: Source) -> dict[str, str]:
    names = sorted(filter(is_model_file, source.files))
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(file_sha256, map(source.path, names)), strict=True))


def given_file(path: str | Path | None) -> GivenFile | None:
    if path is None:
        return None
    file = user_path(path)
    if not file.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    return GivenFile(name=file.name, sha256=file_sha256(file))
