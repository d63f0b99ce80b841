"""Run the probes through the folder, and through its twin that holds the source's weights.

This only measures. The checks judge the figures.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.log import progress
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.probes import ProbeSet, ReferenceResults
from mlx_assay.verify.harness.scores import Decode, Scores, score
from mlx_assay.verify.harness.streamed import Call, Outputs, Read, StreamedModel
from mlx_assay.verify.harness.tolerance import Gap, gap
from mlx_assay.verify.harness.watch import Watch
from mlx_assay.verify.report.schema import Greedy, LayerError


@dataclass
class Twin:
    """What a model has shown that no rounding changes. Folders that differ only in their widths share it."""

    gaps: list[Gap]
    """For each exact probe."""
    watch: Watch
    decoding: list[Finding] = field(default_factory=list)
    """The findings of the `decoding` check, once a folder has passed it."""


Twins = dict[str, Twin]


@dataclass
class Measurements:
    pair: ModelPair
    probes: ProbeSet
    reference: ReferenceResults
    decode: Decode
    is_exact: bool
    """Whether the folder holds the source's very weights. Such a folder is its own twin."""
    compared: list[Probe]
    """The probes whose outputs are kept: at least the first one and the image."""
    twins: Twins
    twin: Twin | None = None
    twin_gaps: dict[Probe, Gap] = field(default_factory=dict)
    folder_gaps: dict[Probe, Gap] = field(default_factory=dict)
    outputs: dict[Probe, Outputs] = field(default_factory=dict)
    """The folder's float32 outputs on the `compared` probes."""
    scores: dict[Probe, Scores] = field(default_factory=dict)
    """For the image and, after `score_windows`, the windows. An exact folder has none."""
    greedy: list[Greedy] = field(default_factory=list)
    _watches: dict[str, Watch] = field(default_factory=dict)

    def run(self, read: Read) -> None:
        """Fill in the figures. `read` gives the folder's weights."""
        if not self.is_exact:
            if (key := self._twin_key()) not in self.twins:
                self.twins[key] = self._run_twin()
            self.twin = self.twins[key]
            self.twin_gaps = dict(zip(self.probes.exact, self.twin.gaps, strict=True))
            self._watches["conversion"] = self.twin.watch
        self._run_folder(read)
        if self.is_exact:
            self.twin_gaps, self._watches["conversion"] = self.folder_gaps, self._watches["accumulated"]

    def score_windows(self, read: Read) -> None:
        """Measure the loss in float32. This is needed only if the stock runtime cannot measure it."""
        if not self.is_exact and self.probes.windows:
            runner = self.pair.runner(read)
            with progress("Measuring the loss", 1) as advance:
                runner.run([partial(self._measure, runner, probe) for probe in self.probes.windows], advance)

    @property
    def is_mixture(self) -> bool:
        return bool(self._watches["accumulated"].experts)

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

    def _twin_key(self) -> str:
        """All that decides the twin's model, its weights and its inputs."""
        folder, source = self.pair.folder, self.pair.source
        return json_sha256(
            [
                folder.config | dict.fromkeys(("quantization", "quantization_config")),
                sorted(name for name in folder.tensors if name.endswith(".weight")),
                source.checkpoint.fingerprint(),
                source.config,
                [transform.id for transform in source.transforms],
                folder.source.id if self.pair.basis else None,
                [probe.digest() for probe in self.probes.exact],
            ]
        )

    def _run_twin(self) -> Twin:
        twin, first, wanted = self.pair.twin(), self.probes.first, self.reference.outputs
        watch = Watch(twin.layout, wanted[first])

        def compare(probe: Probe) -> Gap:
            return gap(probe, twin.forward(probe, watch if probe is first else Call.run), wanted[probe])

        with progress("Running MLX with the source's weights", 1) as advance:
            return Twin(twin.run([partial(compare, probe) for probe in self.probes.exact], advance), watch)

    def _run_folder(self, read: Read) -> None:
        runner, first = self.pair.runner(read), self.probes.first
        trace = self.reference.outputs[first]
        self._watches["accumulated"] = Watch(runner.layout, trace)
        probes = [*self.probes.exact, *self.probes.windows] if self.is_exact else self.compared
        passes: list[Callable[[], object]] = [partial(self._measure, runner, probe) for probe in probes]
        if not self.is_exact:
            forced = self._watches["alone"] = Watch(runner.layout, trace, forced=True)
            passes.append(lambda: runner.forward(first, forced) and None)
        passes += [partial(self._follow, runner, *continued) for continued in self.reference.greedy]
        with progress("Running the folder", 1) as advance:
            runner.run(passes, advance)

    def _measure(self, runner: StreamedModel, probe: Probe) -> None:
        is_first, wanted = probe is self.probes.first, self.reference.outputs[probe]
        outputs = runner.forward(probe, self._watches["accumulated"] if is_first else Call.run)
        if self.is_exact or probe in self.probes.exact:
            self.folder_gaps[probe] = gap(probe, outputs, wanted)
        if probe in self.compared:
            self.outputs[probe] = outputs
        name = "logits" if "logits" in outputs else "logits_per_image"
        is_scored = not self.is_exact and (probe.kind == "image" or probe in self.probes.windows)
        if is_scored and name in outputs and outputs[name].shape == wanted[name].shape:
            self.scores[probe] = score(probe, wanted[name], outputs[name], self.decode)

    def _follow(self, runner: StreamedModel, prompt: Probe, tokens: list[int]) -> None:
        """Find where greedy text departs. Up to there both models read the same text, so one pass does."""
        probe = Probe.of("greedy", [*prompt.ids, *tokens[:-1]], keep=len(tokens))
        ours = runner.forward(probe)["logits"].argmax(1).tolist()
        at = next((index for index, token in enumerate(tokens) if ours[index] != token), None)
        self.greedy.append(
            Greedy(
                prompt=self.decode(prompt.ids.tolist()),
                tokens=len(tokens),
                departs_at=at,
                shared=self.decode(tokens[:at]),
                reference=None if at is None else self.decode(tokens[at : at + 1]),
                model=None if at is None else self.decode(ours[at : at + 1]),
            )
        )
