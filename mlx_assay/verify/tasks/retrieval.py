"""Verify an embedding model or a reranker.

sentence-transformers makes the tokens that the reference and our own model get. The stock runtime gets the
texts themselves, so its prompts, truncation and padding are checked too.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.formats.sentence import (
    MODULES,
    POOLING,
    SETTINGS,
    TEXT_SETTINGS,
    SentenceSteps,
    read_steps,
)
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.errors import InputError
from mlx_assay.runtimes.messages import Retrieve
from mlx_assay.runtimes.process import RuntimeRaised
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.tasks.retrieval import (
    TextBatch,
    compare_scores,
    compare_vectors,
    exact_batches,
    loss_batches,
    read_examples,
)
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.probes import ProbeSet
from mlx_assay.verify.harness.scores import Scores
from mlx_assay.verify.harness.streamed import Read
from mlx_assay.verify.tasks.context import TaskContext, TaskRun
from mlx_assay.verify.weights.recorded import record_of

_SHOWN_CHARACTERS = 80


class RetrievalContext(TaskContext):
    def __post_init__(self) -> None:
        self.refuse_flags((self.options.audio, "takes no sound. Leave out --audio"))
        self.steps = SentenceSteps.of(self.pair.source.config)
        self.reranks = self.task.name == "reranking"
        self.output = "scores" if self.reranks else "embeddings"

    @cached_property
    def exact(self) -> list[TextBatch]:
        return exact_batches(self.steps, self.tokenizer, reranks=self.reranks, long=self.options.long)

    @cached_property
    def batches(self) -> list[TextBatch]:
        """Those on which the loss is measured."""
        return loss_batches(read_examples(self.options.text), self.steps, reranks=self.reranks)

    @cached_property
    def every_probe(self) -> list[Probe]:
        from mlx_assay.models.retrieval.pytorch import text_reader

        read = text_reader(self.pair.source.checkpoint)
        return [
            Probe(kind, read(texts if query is None else [(query, text) for text in texts], prompt))
            for kind, texts, prompt, query in (*self.exact, *self.batches)
        ]

    @cached_property
    def probes(self) -> ProbeSet:
        return ProbeSet([], self.every_probe[: len(self.exact)])

    @cached_property
    def wanted(self) -> list[np.ndarray]:
        """The source's outputs on `batches`. The other probes are asked for too, to share each load."""
        requests = [Recording(probe, blocks=probe is self.probes.first) for probe in self.every_probe]
        return [np.array(found[self.output]) for found in self.expected.get(requests)[len(self.exact) :]]

    def run_reference(self) -> None:
        self.wanted  # noqa: B018

    def request(self, snippet: str) -> Retrieve:
        calls, wide = (
            [(texts, prompt) if query is None else (query, texts, prompt) for _, texts, prompt, query in some]
            for some in (self.batches, self.exact)
        )
        function = "logits" if self.reranks else "embed"
        return Retrieve(mx.default_device().type.name, snippet, function, calls, wide)

    def scored(self, answers: list[Any]) -> TaskRun:
        got, wide = answers[: len(self.batches)], answers[len(self.batches) :]
        if got[0].shape != self.wanted[0].shape:
            raise RuntimeRaised(f"it gives the shape {got[0].shape}, and the source {self.wanted[0].shape}")
        outputs = {
            probe: {self.output: values} for probe, values in zip(self.probes.exact, wide, strict=True)
        }
        return TaskRun(*self._compared(got), outputs)

    def trial(self, read: Read) -> list[Scores]:
        runner = self.pair.runner(read)
        results = runner.run(
            [partial(runner.forward, probe) for probe in self.every_probe[len(self.exact) :]]
        )
        return self._compared([result[self.output] for result in results])[0]

    def _compared(self, got: Sequence[np.ndarray]) -> tuple[list[Scores], dict[str, float]]:
        with np.errstate(all="ignore"):
            losses, ranks, figures = (compare_scores if self.reranks else compare_vectors)(got, self.wanted)
        bounds = pairwise((0, *accumulate(map(len, got))))
        scores = [
            Scores(probe, losses[start:stop], ranks[start:stop], np.zeros((2, 0)), [])
            for probe, (start, stop) in zip(self.every_probe[len(self.exact) :], bounds, strict=True)
        ]
        return scores, figures

    def step_findings(self) -> Iterator[Finding]:
        try:
            own = read_steps(self.pair.folder, self.task.name)
        except InputError as error:
            said = str(error).replace(f"{self.pair.folder.source.id}/", "")
            yield failed(MODULES, "dense" if "Dense" in said else "steps", said)
            return
        findings = [*([] if self.reranks else self._after_network(own)), *self._before_network(own)]
        yield from findings or [
            Finding("passed", "steps", "What is done around the network is the source's.")
        ]

    def _after_network(self, own: SentenceSteps) -> Iterator[Finding]:
        folder, right = self.pair.folder, self.steps
        if POOLING not in folder.source.files:
            said = f"The pooling file {POOLING} is lost."
            # Without the file, mlx-vlm takes the last token for Qwen3, and the mean for the others.
            usual = "lasttoken" if folder.config["model_type"] == "qwen3" else "mean"
            if usual != right.pooling:
                yield failed(
                    POOLING,
                    "pooling",
                    f"{said} The source pools by {right.pooling}, and mlx-vlm then by {usual}.",
                )
            elif record_of(folder):
                yield failed(POOLING, "pooling", f"{said} Swift needs it. Convert the model again.")
            else:
                yield Finding(
                    "warning", POOLING, f"{said} mlx-vlm's default is right for it, but Swift needs the file."
                )
        elif own.pooling != right.pooling:
            yield failed(
                POOLING, "pooling", f"The pooling is {own.pooling}, and the source's is {right.pooling}."
            )
        for number, step in enumerate(right.dense):
            names = (f"dense.{number}.weight", f"{step.path}.linear.weight")
            if number >= len(own.dense) or folder.tensors.keys().isdisjoint(names):
                yield failed(step.path, "dense", f"The Dense module {step.path} is lost.")
            elif own.dense[number] != step:
                yield failed(
                    step.path, "dense", f"The settings of the Dense module {step.path} are not the source's."
                )
        if surplus := own.dense[len(right.dense) :]:
            yield failed(
                MODULES, "dense", f"It lists the Dense module {surplus[0].path}, which the source lacks."
            )
        if own.normalizes != right.normalizes:
            said = "is lost" if right.normalizes else "is added, and the source has none"
            yield failed(MODULES, "normalization", f"The normalization of the vectors {said}.")
        yield from _differing(
            SETTINGS, "steps", "length that vectors are cut to", own.dimensions, right.dimensions
        )

    def _before_network(self, own: SentenceSteps) -> Iterator[Finding]:
        right = self.steps
        for name in sorted(own.prompts.keys() | right.prompts.keys()):
            ours, theirs = own.prompts.get(name), right.prompts.get(name)
            if ours is None:
                yield failed(SETTINGS, "prompt", f"The {name[:40]} prompt {_shown(theirs)} is lost.")
            else:
                yield from _differing(SETTINGS, "prompt", f"{name[:40]} prompt", ours, theirs)
        settings = (
            (SETTINGS, "prompt", "default prompt", "default_prompt"),
            (TEXT_SETTINGS, "truncation", "truncation, in tokens,", "max_tokens"),
            (TEXT_SETTINGS, "steps", "setting do_lower_case", "lowers"),
            (TEXT_SETTINGS, "prompt", "wording of an input", "wording"),
            (TEXT_SETTINGS, "prompt", "chat template's setting", "template_options"),
            (MODULES, "steps", "pair of tokens that gives the score", "answers"),
            (CONFIG, "steps", "activation of the score", "score_activation"),
        )
        for file, kind, what, name in settings:
            yield from _differing(file, kind, what, getattr(own, name), getattr(right, name))


def _differing(file: str, kind: str, what: str, ours: object, theirs: object) -> Iterator[Finding]:
    if ours != theirs:
        yield failed(file, kind, f"The {what} is {_shown(ours)}, and the source's is {_shown(theirs)}.")


def _shown(value: object) -> str:
    return "none" if value in (None, "") else repr(value)[:_SHOWN_CHARACTERS]
