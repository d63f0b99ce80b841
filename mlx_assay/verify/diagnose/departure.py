"""Explain wrong logits from a model that holds the source's weights: is it the config or the definition?"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.registry import own_families
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.diagnose.layers import locate
from mlx_assay.verify.finding import UNEXPLAINED, Finding, failed
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.pair import Build, ModelPair
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.harness.tolerance import RECURRENT_SLACK, Gap, gap, gap_apart_from_ties, is_recurrent

# A nudge rounds once, at the input. Another framework rounds differently in every operation.
_NUDGES = 10


class Rounding(NamedTuple):
    """A gap that is no fault."""

    place: str
    cause: str
    left: Gap
    """The gap when each block is fed the reference's input, so that nothing is magnified."""


@dataclass(frozen=True)
class Departure:
    """A probe on which one definition of the model and the reference disagree."""

    pair: ModelPair
    expected: Expected
    probe: Probe
    wanted: Arrays
    gap: Gap
    build: Build | None = None
    """The definition, if it is not the one that we run."""

    def config_fault(self) -> Finding | None:
        """The folder's fault, if restoring values of the source's config removes the gap."""
        folder, source = self.pair.folder.config, self.pair.source.config
        if not any(differing_keys(folder, source)):
            return None
        best, close = self._outputs(source), min(1, self.gap.excess / 4)

        def is_best(config: Config) -> bool:
            return gap(self.probe, self._outputs(config), best).excess <= close

        # A stock definition may be wrong with the source's config too, and in another way with this one.
        if gap(self.probe, best, self.wanted).excess > close and (self.gap.agrees or is_best(folder)):
            return None
        cause = config_cause(self.pair, is_best)
        if cause is None:
            return None
        module = locate(self.pair.twin(build=self.build), self.probe, self.expected).module
        if cause.involves("tie_word_embeddings"):
            return failed("lm_head", "head", f"The source's own head is lost, or wrongly tied. {cause}")
        rope = "The RoPE setting is wrong. " if cause.involves("rope") else ""
        return failed(module, "config", f"{rope}{cause}", self.gap.absolute)

    def definition_fault(self) -> Finding | Rounding:
        """Where the definition departs, unless the gap is only rounding that the model has magnified."""
        location = locate(self.pair.twin(build=self.build), self.probe, self.expected)
        error = self.gap.absolute
        if location.is_router_tie or (
            location.is_sound and location.is_mixture and self._few_tokens_depart()
        ):
            cause = (
                f"In the {self.probe.kind} probe, rounding broke a tie between two experts the other way, "
                f"which moved a logit by {error:.2g}."
            )
            return Rounding("router tie", cause, location.forced)
        if location.is_sound and error <= _NUDGES * (moved := self._moved_by_a_nudge()):
            cause = (
                f"On the image, the model magnifies float32's rounding to {error:.2g}. PyTorch's own logits "
                f"move by {moved:.2g} when each pixel changes in its last bit."
            )
            return Rounding("magnified rounding", cause, location.forced)
        cause = "MLX's definition departs from PyTorch's here, with the source's own weights and config"
        if known := self.deviations:
            return failed(location.module, "definition", f"{cause}: {'; '.join(map(str, known))}.")
        return failed(location.module, "unknown", f"{cause}. {UNEXPLAINED}")

    @property
    def deviations(self) -> list[Deviation]:
        config = self.pair.source.config
        return [] if config["model_type"] in own_families() else self.pair.source.family.deviations(config)

    @property
    def is_slight(self) -> bool:
        """Whether a small and known difference between the two definitions covers it."""
        if bounds := [known.tolerance for known in self.deviations if known.tolerance is not None]:
            return self.gap.excess <= max(bounds)
        return is_recurrent(self.pair.source.config) and self.gap.excess <= RECURRENT_SLACK

    def _few_tokens_depart(self) -> bool:
        logits = self._outputs(self.pair.folder.config).get("logits")
        return logits is not None and gap_apart_from_ties(self.probe, logits, self.wanted["logits"]).agrees

    def _moved_by_a_nudge(self) -> float:
        """How far PyTorch departs from itself on the next float32 of each pixel. 0 without a picture."""
        pixels = self.probe.inputs.get("pixel_values")
        if pixels is None or pixels.dtype != np.float32 or "logits" not in self.wanted:
            return 0
        inputs = self.probe.inputs | {"pixel_values": np.nextafter(pixels, np.float32(np.inf))}
        [nudged] = self.expected.get([Recording(replace(self.probe, inputs=inputs))])
        return gap(self.probe, {"logits": nudged["logits"]}, self.wanted).absolute

    def _outputs(self, config: Config) -> Outputs:
        twin = self.pair.twin(config, self.build)
        return twin.run([partial(twin.forward, self.probe)])[0]
