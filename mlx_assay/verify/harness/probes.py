"""Choose the probes for a folder and its source, and get the reference's results on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlx_assay.checkpoint.config import context_length, text_section
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import require_verifiable
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.images import image_probe
from mlx_assay.tasks.lengths import length_probes
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.tasks.text import short_probe, text_windows
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.pair import ModelPair

_PROMPT_TOKENS = 12
# Each greedy token is a pass through the weights, so a larger model gets fewer.
_GREEDY_WEIGHTS, _MOST_GREEDY = 400_000_000, 16


@dataclass(frozen=True)
class ProbeOptions:
    """The flags of `verify` that decide what the models are run on."""

    text: Path | None = None
    image: Path | None = None
    long: bool = False
    stream: bool = False
    trust_remote_code: bool = False
    advises: bool = True
    audio: Path | None = None


class ProbeSet(NamedTuple):
    windows: list[Probe]
    """The text on which the loss is measured. An encoder such as CLIP has none."""
    exact: list[Probe]
    """The probes on which logits must equal PyTorch's: a short one, any long one, then any image."""

    @property
    def first(self) -> Probe:
        """The probe on which each layer's error is measured."""
        return self.exact[0]

    @property
    def brief(self) -> list[Probe]:
        """The first probe and any image, which reach the whole model at little cost."""
        return [probe for probe in self.exact if probe is self.first or probe.kind == "image"]


class ReferenceResults(NamedTuple):
    outputs: dict[Probe, Arrays]
    """For each probe and window. The first probe also has each block's input and output."""
    greedy: list[tuple[Probe, list[int]]]
    """Prompts, each with the reference's greedy continuation."""


def choose_probes(pair: ModelPair, tokenizer: Any, options: ProbeOptions) -> ProbeSet:
    source = pair.source
    require_verifiable(source.config)
    takes_images = source.family.image_inputs and not pair.is_text_only
    if options.image and not takes_images:
        raise InputError("This model takes no images. Leave out --image.")
    if options.text and not pair.predicts_tokens:
        raise InputError("This model predicts no text. Leave out --text.")

    windows: list[Probe] = []
    exact: list[Probe] = []
    if pair.predicts_tokens:
        context = context_length(source.config)
        rows = source.weights[pair.embedding].shape[0] if pair.embedding else 0
        vocabulary: int = text_section(source.config).get("vocab_size") or rows
        # The user's text only measures the loss. One that repeats a token, say, would hide a wrong RoPE.
        windows = built_in = text_windows(tokenizer, vocabulary, context, None)
        short = short_probe(built_in, context)
        configs = source.config, pair.folder.config
        exact = [short, *length_probes(*configs, short, built_in, pair.weight_count, long=options.long)]
        if options.text:
            windows = text_windows(tokenizer, vocabulary, context, options.text)
            # A float folder's logits are held to PyTorch's on every window, so it keeps the built-in ones.
            exact += [] if pair.folder.config.get("quantization") else built_in
    if takes_images:
        exact.append(
            image_probe(source.family, source.checkpoint, options.image, predicts_tokens=pair.predicts_tokens)
        )
    return ProbeSet(windows, exact)


def run_reference(
    pair: ModelPair, probes: ProbeSet, expected: Expected, options: ProbeOptions
) -> ReferenceResults:
    """Ask for everything at once, so that all probes share each load of a block."""
    half = len(probes.first.ids) // 2
    steps = _MOST_GREEDY if options.long else min(_MOST_GREEDY, max(2, _GREEDY_WEIGHTS // pair.weight_count))
    steps = 1 if options.stream else min(steps, half)
    prompts = [
        Probe.of(window.kind, window.ids[: min(_PROMPT_TOKENS, half)]) for window in probes.windows[:1]
    ]
    every = [*probes.exact, *probes.windows]
    requests = [Recording(probe, blocks=probe is probes.first) for probe in every]
    results = expected.get([*requests, *(Recording(prompt, greedy=steps) for prompt in prompts)])
    continuations = [result["ids"].tolist() for result in results[len(every) :]]
    return ReferenceResults(
        dict(zip(every, results, strict=False)), list(zip(prompts, continuations, strict=True))
    )
