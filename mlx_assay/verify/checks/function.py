"""With the source's weights in it, does the folder's model compute what PyTorch's does?"""

from dataclasses import dataclass
from functools import partial

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.registry import own_families
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.context import RUN_ERRORS, Build, ModelPair, ProbeSet
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.diagnose.layers import locate
from mlx_assay.verify.finding import UNEXPLAINED, Fault
from mlx_assay.verify.harness.expected import Expected, Recording
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.harness.tolerance import RECURRENT_SLACK, Gap, gap, is_recurrent
from mlx_assay.verify.report.schema import Check

# As a multiple of the tolerance.
_FAINT = 0.1


def check_arithmetic(subject: ModelPair, trial: ProbeSet, gaps: dict[Probe, Gap]) -> list[Check | Fault]:
    """Explain each probe that disagrees. The gap of one that a router's tie explains is replaced."""
    findings: list[Check | Fault] = []
    ordered = sorted(gaps, key=lambda probe: (probe.kind == "image", len(probe.ids)))
    wrong = [probe for probe in ordered if not gaps[probe].agrees]
    # An error within the tolerance is a fault too, if the source's config removes most of it.
    for probe in wrong or [probe for probe in ordered if gaps[probe].excess > _FAINT][:1]:
        error = gaps[probe].absolute
        departure = Departure(subject, trial.expected, probe, trial.wanted[probe], gaps[probe])
        if fault := departure.config_fault():
            return [fault]
        if departure.gap.agrees or departure.is_slight:
            continue
        if isinstance(found := departure.definition_fault(), Gap):
            gaps[probe] = found
            detail = (
                f"Rounding tipped a tie between two experts in the {probe.kind} probe, which moved a logit "
                f"by {error:.2g}. That is left out of the largest error, since every layer agrees but for it."
            )
            findings.append(Check(name="router tie", status="passed", detail=detail))
            # The others are likely ties too, and can share one pass of the reference.
            trial.expected.get([Recording(other, blocks=True) for other in wrong])
        elif probe.kind == "long" and subject.folder.config["model_type"] not in own_families():
            # No folder could do better, and this one is right up to there.
            detail = (
                f"MLX's definition departs from PyTorch's by {error:.2g} in {found.module} at "
                f"{len(probe.ids):,} tokens, past the sliding window or RoPE limit. Keep prompts shorter."
            )
            findings.append(Check(name="long prompts", status="warning", detail=detail))
        else:
            return [found]
    for probe, found in gaps.items():
        if probe.kind == "image":
            detail = f"With an image, it agrees within {found.absolute:.1g}."
            findings.append(Check(name="image", status="passed", detail=detail))
    return findings


def run_fault(subject: ModelPair, probe: Probe, error: Exception) -> Fault:
    """For a model that loads, and raises when it is run."""

    def runs(config: Config) -> bool:
        twin = subject.twin(config)
        return bool(twin.run([partial(twin.forward, probe)]))

    try:
        runs(subject.folder.config)
        cause = None
    except RUN_ERRORS:
        cause = config_cause(subject, runs)
    what = f"The model raises {type(error).__name__} when it is run: {str(error).strip()[:200].rstrip('.')}."
    return Fault("config.json", "config", f"{cause} {what}") if cause else Fault("model", "run", what)


@dataclass(frozen=True)
class Departure:
    """A probe on which one definition of the model and the reference disagree."""

    subject: ModelPair
    expected: Expected
    probe: Probe
    wanted: Arrays
    gap: Gap
    build: Build | None = None

    def config_fault(self) -> Fault | None:
        folder, source = self.subject.folder.config, self.subject.source.config
        if not any(differing_keys(folder, source)):
            return None
        best, close = self._outputs(source), min(1, self.gap.excess / 4)

        def is_best(config: Config) -> bool:
            return gap(self.probe, self._outputs(config), best).excess <= close

        # A stock definition may be wrong with the source's config too, and in another way with this one.
        if gap(self.probe, best, self.wanted).excess > close and (self.gap.agrees or is_best(folder)):
            return None
        cause = config_cause(self.subject, is_best)
        if cause is None:
            return None
        module = locate(self.subject.twin(build=self.build), self.probe, self.expected).module
        if "tie_word_embeddings" in cause:
            return Fault("lm_head", "head", f"The source's own head is lost, or wrongly tied. {cause}")
        return Fault(module, "config", f"The RoPE setting is wrong. {cause}" if "rope" in cause else cause)

    def definition_fault(self) -> Fault | Gap:
        """If it is only a tie in a router, the error that is left without it."""
        location = locate(self.subject.twin(build=self.build), self.probe, self.expected)
        if location.is_router_tie:
            return location.forced
        cause = "MLX's definition departs from PyTorch's here, with the source's own weights and config"
        if known := self.known_differences:
            return Fault(location.module, "definition", f"{cause}: {'; '.join(map(str, known))}.")
        return Fault(location.module, "unknown", f"{cause}. {UNEXPLAINED}")

    @property
    def known_differences(self) -> list[Deviation]:
        config = self.subject.source.config
        return (
            []
            if config["model_type"] in own_families()
            else self.subject.source.family.deviations(config)
        )

    @property
    def is_slight(self) -> bool:
        """Whether a small and known difference between the two definitions covers it."""
        if bounds := [known.tolerance for known in self.known_differences if known.tolerance is not None]:
            return self.gap.excess <= max(bounds)
        return is_recurrent(self.subject.source.config) and self.gap.excess <= RECURRENT_SLACK

    def _outputs(self, config: Config) -> Outputs:
        twin = self.subject.twin(config, self.build)
        return twin.run([partial(twin.forward, self.probe)])[0]
