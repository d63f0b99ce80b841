"""Verify Whisper: its features, encoder and decoder apart, and then its transcripts and word times."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.tokenizer import GENERATION_CONFIG
from mlx_assay.models.speech.family import WEIGHTS, alignment_heads, generation_settings
from mlx_assay.models.speech.whisper import HEADS
from mlx_assay.reference.cache import Arrays
from mlx_assay.runtimes.messages import Heard, Listen, Spoken
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.tasks.speech import HOP, SpeechClip, features_of, read_clips, window_samples, word_errors
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.probes import ProbeSet
from mlx_assay.verify.harness.scores import Scores, score
from mlx_assay.verify.harness.streamed import Read, StreamedModel
from mlx_assay.verify.tasks.context import TaskContext, TaskRun
from mlx_assay.verify.verdict import RUNTIME

# The features span about 2. Two Fourier transforms in float32 differ by far less, even in the quietest bins.
_FEATURE_ERROR = 0.01
# The KL is taken along the source's transcript, and so misses a folder that leaves it and then goes astray.
_NOTABLE_WORDS = 0.1
_TABLES = {
    "suppress_tokens": ("suppressed", "suppressed tokens"),
    "begin_suppress_tokens": ("suppressed", "tokens that are suppressed at the start"),
    "lang_to_id": ("languages", "language tables"),
    "task_to_id": ("languages", "task tables"),
}


class SpeechContext(TaskContext):
    def __post_init__(self) -> None:
        self.refuse_flags(
            (self.options.text, "takes no text. Give --audio in place of --text"),
            (self.options.long, "hears one window at a time. Leave out --long"),
            (self.options.stream, "reads its source again for each token. Leave out --stream"),
        )

    @cached_property
    def clips(self) -> list[SpeechClip]:
        return read_clips(self.options.audio, window_samples(self.pair.source.checkpoint))

    @cached_property
    def features(self) -> list[np.ndarray]:
        return features_of(self.pair.source.checkpoint, [clip.samples for clip in self.clips])

    @cached_property
    def transcripts(self) -> list[Arrays]:
        """What the source makes of each clip, as `Transcriber.results` gives it."""
        inputs = (
            {"input_features": features, "frames": np.array(len(clip.samples) // HOP)}
            for clip, features in zip(self.clips, self.features, strict=True)
        )
        return self.expected.get([Recording(Probe("speech", each)) for each in inputs])

    @cached_property
    def probes(self) -> ProbeSet:
        first = self.transcripts[0]
        inputs = {
            "input_ids": first["ids"][None],
            "input_features": self.features[0],
            "audio": first["audio"],
        }
        return ProbeSet([], [Probe("speech", {name: np.array(value) for name, value in inputs.items()})])

    def run_reference(self) -> None:
        self.reference  # noqa: B018

    def request(self, snippet: str) -> Listen:
        clips = [
            Spoken(clip.samples, wanted["ids"].tolist(), wanted["text"].tolist())
            for clip, wanted in zip(self.clips, self.transcripts, strict=True)
        ]
        return Listen(mx.default_device().type.name, snippet, clips, self.probes.first.inputs)

    def scored(self, answers: list[Any]) -> TaskRun:
        heard: list[Heard] = answers[:-1]
        end = self.tokenizer.convert_tokens_to_ids("<|endoftext|>")
        counts, delays, feature_error = np.zeros(2), [], 0.0
        for (features, _, tokens, times), wanted, right in zip(
            heard, self.transcripts, self.features, strict=True
        ):
            words = self.decode([token for token in tokens if token < end])
            counts += word_errors(words, self.decode(wanted["text"].tolist()))
            delays += [abs(time - float(wanted["times"][token])) for token, time in times.items()]
            # The last frames reach past the clip, which each pads in its own way.
            frames = features.shape[1] - 2
            feature_error = max(
                feature_error, float(np.abs(features[:, :frames] - right[0, :, :frames]).max())
            )
        figures = {"word_error_rate": counts[0] / max(counts[1], 1), "word_time_error": np.mean(delays or 0)}
        if feature_error <= _FEATURE_ERROR:
            said = Finding(
                "passed", "features", f"mlx-audio's equal transformers' within {feature_error:.1g}."
            )
        else:
            said = failed(
                "features", RUNTIME, f"mlx-audio's features depart from the source's by {feature_error:.2g}."
            )
        findings = [said]
        if (rate := figures["word_error_rate"]) > _NOTABLE_WORDS:
            cause = f"{rate:.0%} of the words in its own transcripts differ from the source's."
            findings.append(Finding("warning", "transcripts", cause, figure=rate))
        scores = self._scores([each.logits for each in heard])
        return TaskRun(scores, figures, {self.probes.first: answers[-1].outputs}, tuple(findings))

    def trial(self, read: Read) -> list[Scores]:
        def logits(runner: StreamedModel, wanted: Arrays, features: np.ndarray) -> np.ndarray:
            return np.asarray(runner.model(mx.array(wanted["ids"])[None], mx.array(features))[0])

        runner, pairs = self.pair.runner(read), zip(self.transcripts, self.features, strict=True)
        return self._scores(runner.run([partial(logits, runner, *pair) for pair in pairs]))

    def _scores(self, logits: list[np.ndarray]) -> list[Scores]:
        return [
            score(Probe.of(clip.name, wanted["ids"]), wanted["decoder"], got, self.decode)
            for clip, wanted, got in zip(self.clips, self.transcripts, logits, strict=True)
        ]

    def step_findings(self) -> Iterator[Finding]:
        findings = list(self._lost_settings())
        said = "The alignment heads, suppressed tokens and language tables are the source's."
        yield from findings or [Finding("passed", GENERATION_CONFIG, said)]

    def _lost_settings(self) -> Iterator[Finding]:
        folder, source = self.pair.folder, self.pair.source.checkpoint
        ours, theirs = generation_settings(folder), generation_settings(source)
        if heads := sorted(alignment_heads(source)):
            held = {GENERATION_CONFIG: alignment_heads(folder)}
            if HEADS in folder.tensors or WEIGHTS in folder.source.files:
                stored = folder.tensors.get(HEADS)
                held[folder.shard_of.get(HEADS, WEIGHTS)] = [] if stored is None else stored.read().tolist()
            for file, listed in held.items():
                if sorted(listed) != heads:
                    state = "are not the source's" if listed else "are lost"
                    yield failed(
                        file, "alignment", f"The alignment heads in {file} {state}, so word times are wrong."
                    )
        for key, (kind, what) in _TABLES.items():
            if theirs.get(key) and ours.get(key) != theirs[key]:
                state = "are not the source's" if ours.get(key) else "are lost"
                yield failed(GENERATION_CONFIG, kind, f"The {what} ({key}) {state}.")
