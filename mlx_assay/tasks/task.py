"""What each kind of model is for, and how its loss is named, graded and limited.

A report keeps any task's loss under the name `kl`, and `--max-kl` limits it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from mlx_assay.errors import InputError

if TYPE_CHECKING:
    from mlx_assay.models.family import Family

Grade = Literal["excellent", "good", "fair", "poor"]
TaskName = Literal["text", "vision", "clip", "embedding", "reranking", "speech"]


@dataclass(frozen=True)
class Task:
    name: TaskName
    kind: str
    """A model of this task, for a sentence: "an embedding model"."""
    loss: str
    grades: Mapping[Grade, float]
    """The highest loss of each."""
    limit: float
    float_limit: float
    """The default limit for a folder with no quantized weight."""
    meanings: Mapping[Grade, str]
    outputs: str = "logits"
    items: str = "tokens"
    """What the loss is a mean over."""
    figures: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The further measures of a report, each with its label and its format."""
    runtime: str | None = None
    """The stock package that runs the card's snippet, where the family names none."""
    pipeline_tag: str | None = None
    extra: str = ""
    packages: tuple[str, ...] = ()
    """What that extra of mlx-assay brings, by the names that Python imports."""

    @property
    def title(self) -> str:
        return self.loss[0].upper() + self.loss[1:]

    def grade_of(self, loss: float) -> Grade:
        return next((grade for grade, most in self.grades.items() if loss <= most), "poor")

    def require_extra(self) -> None:
        if lacking := [package for package in self.packages if find_spec(package) is None]:
            raise InputError(
                f"This is {self.kind}, which needs {lacking[0].replace('_', '-')}. "
                f"Run `pip install '.[{self.extra}]'` in mlx-assay's folder."
            )


TEXT = Task(
    "text",
    "a language model",
    "KL",
    {"excellent": 0.01, "good": 0.1, "fair": 0.25},
    limit=0.75,
    # Such a KL raises the perplexity by about 3%.
    float_limit=0.03,
    meanings={
        "excellent": "It can hardly be told from its source.",
        "good": "It is close to its source, and fit for everyday use.",
        "fair": "It is noticeably worse than its source, most of all on long or exact work.",
        "poor": "It often chooses other words than its source, so expect worse answers.",
    },
)
EMBEDDING = Task(
    "embedding",
    "an embedding model",
    "cosine distance",
    {"excellent": 0.001, "good": 0.02, "fair": 0.06},
    limit=0.15,
    float_limit=0.003,
    meanings={
        "excellent": "Its vectors can stand in for its source's, even in an index that the source built.",
        "good": "It finds nearly the same neighbours as its source.",
        "fair": "It often orders close neighbours in another way. Do not mix its vectors with the source's.",
        "poor": "It misses many of the neighbours that its source finds, so expect worse search.",
    },
    outputs="vectors",
    items="texts",
    figures={
        "cosine_mean": ("Cosine to the source's vectors, mean", ".6f"),
        "cosine_worst": ("Cosine, worst", ".6f"),
        "neighbours_kept": ("Of the ten nearest neighbours, kept", ".1%"),
    },
    runtime="mlx-vlm",
    pipeline_tag="sentence-similarity",
    extra="retrieval",
    packages=("sentence_transformers", "mlx_vlm"),
)
RERANKING = replace(
    EMBEDDING,
    name="reranking",
    kind="a reranker",
    loss="relative score error",
    grades={"excellent": 0.0001, "good": 0.003, "fair": 0.02},
    limit=0.1,
    float_limit=0.003,
    meanings={
        "excellent": "Its scores can stand in for its source's, even against a threshold.",
        "good": "It ranks as its source does, apart from near ties.",
        "fair": "It often swaps documents with close scores. Set any threshold on its scores anew.",
        "poor": "It often ranks in another order than its source, so expect worse search.",
    },
    outputs="scores",
    items="pairs",
    figures={
        "score_error": ("Error of a score, root mean square", ".3g"),
        "score_error_worst": ("Error of a score, worst", ".3g"),
        "ranking_agreement": ("Pairs of documents in the source's order", ".1%"),
    },
    pipeline_tag="text-ranking",
)
SPEECH = Task(
    "speech",
    "a speech model",
    "KL",
    {"excellent": 0.002, "good": 0.05, "fair": 0.15},
    limit=0.5,
    float_limit=0.01,
    meanings={
        "excellent": "It writes its source's transcripts.",
        "good": "It changes a word of its source's transcripts now and then.",
        "fair": "It changes noticeably more words than that, most of all in unclear speech.",
        "poor": "It often hears other words than its source, and may drop or repeat phrases.",
    },
    figures={
        "word_error_rate": ("Word error rate against the source's transcript", ".1%"),
        "word_time_error": ("Error of a word's time, mean, in seconds", ".3f"),
    },
    runtime="mlx-audio",
    pipeline_tag="automatic-speech-recognition",
    extra="speech",
    packages=("mlx_audio",),
)


def task_named(name: str | None) -> Task:
    """Vision models and CLIP are graded as text is."""
    return next((task for task in (EMBEDDING, RERANKING, SPEECH) if task.name == name), TEXT)


def stock_runtime(family: "Family") -> str | None:
    """The package that a downloader would open this family's folders with. None if there is none."""
    return family.runtime or task_named(family.task).runtime
