"""Explain wrong logits from a model that holds the source's weights: is it the config or the definition?"""

from dataclasses import dataclass
from functools import partial

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.registry import own_families
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.diagnose.layers import locate
from mlx_assay.verify.finding import UNEXPLAINED, Finding, failed
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.pair import Build, ModelPair
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.harness.tolerance import RECURRENT_SLACK, Gap, gap, gap_apart_from_ties, is_recurrent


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

    def definition_fault(self) -> Finding | Gap:
        """Where the definition departs. If only a router's tie does, the gap that is left without it."""
        location = locate(self.pair.twin(build=self.build), self.probe, self.expected)
        if location.is_router_tie or (location.is_sound_mixture and self._few_tokens_depart()):
            return location.forced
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

    def _outputs(self, config: Config) -> Outputs:
        twin = self.pair.twin(config, self.build)
        return twin.run([partial(twin.forward, self.probe)])[0]
