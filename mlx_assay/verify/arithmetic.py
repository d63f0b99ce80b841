"""With the source's weights in it, does the folder's model compute what PyTorch's does?"""

from dataclasses import dataclass
from functools import partial

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import own_families
from mlx_assay.verify.config_causes import config_cause, differing_keys
from mlx_assay.verify.distance import RECURRENT_SLACK, Gap, gap, is_recurrent
from mlx_assay.verify.expected import Arrays, Expected
from mlx_assay.verify.fault import UNEXPLAINED, Fault
from mlx_assay.verify.layerwise import locate
from mlx_assay.verify.probes import Probe
from mlx_assay.verify.runner import Outputs
from mlx_assay.verify.subject import Build, Subject

_LIKE_BFLOAT16 = 200


@dataclass(frozen=True)
class Departure:
    """A probe on which one definition of the model and the reference disagree."""

    subject: Subject
    expected: Expected
    probe: Probe
    wanted: Arrays
    gap: Gap
    build: Build | None = None

    def config_fault(self) -> Fault | None:
        folder, source = self.subject.folder.config, self.subject.source.config
        if not any(differing_keys(folder, source)):
            return None
        best = self._outputs(source)
        # A stock definition may be wrong with the source's config too, and in another way with this one.
        if (
            not gap(self.probe, best, self.wanted).agrees
            and gap(self.probe, self._outputs(folder), best).agrees
        ):
            return None
        cause = config_cause(self.subject, lambda config: gap(self.probe, self._outputs(config), best).agrees)
        if cause is None:
            return None
        module = locate(self.subject.twin(build=self.build), self.probe, self.expected).module
        if "tie_word_embeddings" in cause:
            return Fault("lm_head", "head", f"The source's own head is lost, or wrongly tied. {cause}")
        return Fault(module, "config", f"The RoPE setting is wrong. {cause}" if "rope" in cause else cause)

    def definition_fault(self) -> Fault | None:
        """None if it is only a tie in a router."""
        location = locate(self.subject.twin(build=self.build), self.probe, self.expected)
        if location.is_router_tie:
            return None
        cause = "MLX's definition departs from PyTorch's here, with the source's own weights and config"
        if known := self.known_differences:
            return Fault(location.module, "definition", f"{cause}: {'; '.join(known)}.")
        return Fault(location.module, "unknown", f"{cause}. {UNEXPLAINED}")

    @property
    def known_differences(self) -> list[str]:
        config = self.subject.source.config
        return (
            []
            if config["model_type"] in own_families()
            else self.subject.source.family.stock_differences(config)
        )

    @property
    def is_slight(self) -> bool:
        """Whether a small and known difference between the two definitions covers it."""
        if any(sentence.endswith("(a small error)") for sentence in self.known_differences):
            return self.gap.excess <= _LIKE_BFLOAT16
        return is_recurrent(self.subject.source.config) and self.gap.excess <= RECURRENT_SLACK

    def _outputs(self, config: Config) -> Outputs:
        twin = self.subject.twin(config, self.build)
        return twin.run([partial(twin.forward, self.probe)])[0]
