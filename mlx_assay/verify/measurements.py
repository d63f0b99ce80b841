"""Run the probes through the folder, and through its twin that holds the source's weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mlx_assay.checkpoint.config import text_section
from mlx_assay.log import progress
from mlx_assay.metrics import token_errors
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.lengths import limits, rope_scaling
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.checks import behaviour
from mlx_assay.verify.checks.loss import Scores, score
from mlx_assay.verify.context import ModelPair, ProbeSet, model_dtype
from mlx_assay.verify.diagnose.layers import Watch
from mlx_assay.verify.finding import Fault
from mlx_assay.verify.parameters import Parameter
from mlx_assay.verify.report.schema import Check, Greedy, LayerError
from mlx_assay.verify.runner import Call, Outputs, StreamedModel
from mlx_assay.verify.tolerance import Gap, gap

_DECODED_TOKENS = 24
# The cosine of two vectors this far apart is 0.99.
_NOTABLE_ERROR = 0.14


@dataclass
class Measurements:
    subject: ModelPair
    trial: ProbeSet
    twin_gaps: dict[Probe, Gap] = field(default_factory=dict)
    folder_gaps: dict[Probe, Gap] = field(default_factory=dict)
    outputs: dict[Probe, Outputs] = field(default_factory=dict)
    """The folder's, on the first probe and the image."""
    scores: dict[Probe, Scores] = field(default_factory=dict)
    greedy: list[Greedy] = field(default_factory=list)
    findings: list[Check | Fault] = field(default_factory=list)
    _watches: dict[str, Watch] = field(default_factory=dict)

    def run_twin(self) -> None:
        twin, first = self.subject.twin(), self.trial.exact[0]
        watch = self._watches["conversion"] = Watch(twin.layout, self.trial.wanted[first])

        def compare(probe: Probe) -> None:
            outputs = twin.forward(probe, watch if probe is first else Call.run)
            self.twin_gaps[probe] = gap(probe, outputs, self.trial.wanted[probe])

        with progress("Running MLX with the source's weights", 1) as advance:
            twin.run([partial(compare, probe) for probe in self.trial.exact], advance)

    def run_folder(self, weights: dict[str, Parameter], *, is_exact: bool) -> None:
        """A folder that holds the source's very weights is its own twin."""
        trial, runner = self.trial, self.subject.runner(lambda name: weights[name].array())
        first, dtype = trial.exact[0], model_dtype(weights)
        free = self._watches["accumulated"] = Watch(runner.layout, trial.wanted[first])
        probes = [probe for probe in trial.exact if is_exact or probe is first or probe.kind == "image"]
        passes: list[Callable[[], object]] = [
            partial(self._measure, runner, probe, free, is_exact) for probe in (*probes, *trial.windows)
        ]
        if not is_exact:
            forced = self._watches["alone"] = Watch(runner.layout, trial.wanted[first], forced=True)
            passes.append(lambda: runner.forward(first, forced) and None)
        passes += [lambda pair=pair: self.greedy.append(self._greedy(runner, *pair)) for pair in trial.greedy]
        if trial.windows:
            passes += self._behaviours(runner)
        if narrows := bool(trial.windows) and dtype != np.float32:
            passes.append(partial(behaviour.in_own_dtype, runner, first, dtype))
        with progress("Running the folder", 4 if trial.windows else 1) as advance:
            results = runner.run(passes, advance)
        self.findings += [result for result in results if isinstance(result, Check | Fault)]
        if narrows and not isinstance(narrow := results[-1], Fault):
            assert narrow is None or isinstance(narrow, np.ndarray)
            self.findings.append(behaviour.dtype_check(dtype, narrow, self.outputs[first]["logits"]))
        if is_exact:
            self.twin_gaps, self._watches["conversion"] = self.folder_gaps, free

    def layers(self) -> list[LayerError]:
        def median(kind: str, path: str) -> float | None:
            errors = self._watches[kind].errors.get(path) if kind in self._watches else None
            return float(np.median(errors)) if errors is not None and np.isfinite(errors).all() else None

        ours, theirs = (self._watches[kind].experts for kind in ("accumulated", "conversion"))
        return [
            LayerError(
                layer=index,
                **{kind: median(kind, path) for kind in ("conversion", "alone", "accumulated")},
                experts_changed=float((ours[path] != theirs[path]).any(1).mean()) if path in ours else None,
            )
            for index, path in enumerate(self._watches["accumulated"].layout.layers)
        ]

    def _measure(self, runner: StreamedModel, probe: Probe, watch: Watch, is_exact: bool) -> None:
        is_first, wanted = probe is self.trial.exact[0], self.trial.wanted[probe]
        outputs = runner.forward(probe, watch if is_first else Call.run)
        if is_exact or probe in self.trial.exact:
            self.folder_gaps[probe] = gap(probe, outputs, wanted)
        if is_first or probe.kind == "image":
            self.outputs[probe] = outputs
        if not is_exact and "logits" not in outputs:
            self.findings.append(_embedding_check(outputs, wanted))
        name = "logits" if "logits" in outputs else "logits_per_image"
        is_scored = probe.kind == "image" or probe in self.trial.windows
        if is_scored and not is_exact and name in outputs and outputs[name].shape == wanted[name].shape:
            self.scores[probe] = score(probe, wanted[name], outputs[name], self.trial.decode)

    def _greedy(self, runner: StreamedModel, prompt: Probe, tokens: list[int]) -> Greedy:
        """Up to their first difference both models read the same text, so one pass finds it."""
        probe = Probe.of("greedy", [*prompt.ids, *tokens[:-1]], keep=len(tokens))
        ours, decode = runner.forward(probe)["logits"].argmax(1).tolist(), self.trial.decode
        at = next((index for index, token in enumerate(tokens) if ours[index] != token), None)
        return Greedy(
            prompt=decode(prompt.ids.tolist()),
            tokens=len(tokens),
            departs_at=at,
            shared=decode(tokens[:at]),
            reference=None if at is None else decode(tokens[at : at + 1]),
            model=None if at is None else decode(ours[at : at + 1]),
        )

    def _behaviours(self, runner: StreamedModel) -> list[Callable[[], object]]:
        config, first = self.subject.source.config, self.trial.exact[0]
        if text_section(config).get("use_bidirectional_attention") is True:
            return []  # A prompt attends both ways, so that feeding it in pieces rightly changes it.
        brief = Probe.of("short", first.ids[:_DECODED_TOKENS])
        passes: list[Callable[[], object]] = [
            partial(behaviour.cached_decoding, runner, brief, len(brief.ids) - 1)
        ]
        if len(brief.ids) > 2:
            passes.append(partial(behaviour.padded_batch, runner, brief))
        longest = max((p for p in self.trial.exact if p.kind != "image"), key=lambda probe: len(probe.ids))
        crossed = [limit.tokens for limit in limits(config) if limit.tokens < len(longest.ids)]
        # Dynamic NTK scaling gives cached keys other angles than prefill does, in transformers too.
        if crossed and "dynamic" not in rope_scaling(config).values():
            passes.append(partial(behaviour.cached_decoding, runner, longest, min(crossed) - 1))
        return passes


def _embedding_check(outputs: Outputs, wanted: Arrays) -> Check:
    """An encoder has no distribution over tokens, so its loss is the error of its vectors."""
    vectors = [name for name in outputs if not name.startswith("logits")]
    errors = {name: float(token_errors(outputs[name], wanted[name]).mean()) for name in vectors}
    listed = " and ".join(f"{name} by {error:.1%}" for name, error in errors.items())
    notable = max(errors.values()) > _NOTABLE_ERROR
    detail = f"Rounding moves {listed}." + (" Try more bits." if notable else "")
    return Check(name="embeddings", status="warning" if notable else "passed", detail=detail)
