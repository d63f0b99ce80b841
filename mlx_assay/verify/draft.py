"""Is the draft head the source's, and how often does it draft the token that the source's head drafts?

A wrong head changes no reply, since the model checks every draft. It silently makes decoding slower instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.source import DRAFT_FOLDER, is_draft_file
from mlx_assay.convert.draft import (
    DraftHead,
    folder_head,
    has_draft_folder,
    has_draft_head,
    source_head,
    with_head_file,
)
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.quantize.rtn import NotFinite
from mlx_assay.quantize.width import Width
from mlx_assay.upstream.mlx_vlm.definitions import is_installed
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.harness.parameters import Parameter, as_parameter
from mlx_assay.verify.weights.recorded import record_of

if TYPE_CHECKING:
    from mlx_assay.reference.draft import HeadInputs

KIND = "draft"
_FLOAT32 = np.dtype("float32")
_TEXTS, _TOKENS = 4, 129
# Of a state's norm. A near tie between experts may send a few tokens another way, so those are left out.
_MOST_ERROR, _SHARE_COMPARED = 2e-3, 0.95
_BFLOAT16_STEP, _FLOAT16_LEAST = 2.0**-7, 2.0**-24
# Another device breaks ties in another way, which leaves the error's size as it is.
_ROUNDING_SLACK = 1.1


def check(context: Context) -> Iterator[Finding]:
    folder, source = context.pair.folder, context.pair.source
    record = record_of(folder)
    recorded = {
        name: digest for name, digest in (record.files if record else {}).items() if is_draft_file(name)
    }
    if not any(map(is_draft_file, folder.source.files)):
        if recorded:
            yield Finding("warning", DRAFT_FOLDER, "The draft head that was converted with it is gone.", KIND)
        return
    if not is_installed():
        raise InputError("Checking the draft head needs mlx-vlm. Run `pip install '.[vision]'`.")
    try:
        if not has_draft_head(source.checkpoint):
            raise InputError("The source has none.")
        ours, original = (
            folder_head(folder, _FLOAT32),
            source_head(source.checkpoint, source.config, _FLOAT32),
        )
    except InputError as error:
        yield failed(DRAFT_FOLDER, KIND, f"The draft head is not the source's. {error}")
        return
    changed = [name for name, digest in recorded.items() if context.files.get(name) != digest]
    if fault := _wrong_weight(ours, original):
        yield fault
    elif weights := [name for name in changed if name.endswith(".safetensors")]:
        yield failed(weights[0], KIND, f"{weights[0]} does not have the hash that it was written with.")
    else:
        yield from _in_stock_runtime(folder)
        yield _compared(context, ours, original)


def _wrong_weight(ours: DraftHead, original: DraftHead) -> Finding | None:
    for name in sorted(ours.weights.keys() | original.weights.keys()):
        stored, wanted = ours.weights.get(name), original.weights.get(name)
        if not (stored and wanted and stored.shape == wanted.shape and _is_rounding(stored, wanted)):
            cause = f"The draft head's {name} is not the source's, rounded."
            if stored and wanted and len(stored.shape) == 1 and stored.shape == wanted.shape:
                offset = wanted.read().astype(_FLOAT32) - stored.read().astype(_FLOAT32)
                if np.allclose(np.abs(offset), 1, atol=0.05):
                    how = "lacks the offset of 1" if offset.mean() > 0 else "has 1 added once too often"
                    cause = f"The draft head's {name} {how}, so the model would reject nearly every draft."
            return failed(f"{DRAFT_FOLDER}/{module_of(name)}", KIND, cause)
    return None


def _is_rounding(stored: MappedTensor, wanted: MappedTensor) -> bool:
    """Whether it is no further from the source's than plain rounding to its width and dtype is."""
    packed = stored.packed
    form = Parameter(stored.shape, packed.parts, Width(*packed[:3])) if packed else as_parameter(stored)
    # The source's own dtype may have been the narrower one when its norms got their offset.
    step = max(float(ml_dtypes.finfo(form.dtype or _FLOAT32).eps), _BFLOAT16_STEP)
    for rows in form.chunks():
        [got], [exact] = (as_parameter(tensor).raw(*rows) for tensor in (stored, wanted))
        got, exact = got.astype(_FLOAT32), exact.astype(_FLOAT32)
        try:
            plain = np.linalg.norm(form.decode(form.encode(exact)) - exact, axis=1) if packed else 0
        except NotFinite:
            return False
        allowed = (
            _ROUNDING_SLACK * plain + step * np.linalg.norm(exact, axis=1) + _FLOAT16_LEAST * got.shape[1]
        )
        if not (np.linalg.norm(got - exact, axis=1) <= allowed).all():
            return False
    return True


def _in_stock_runtime(folder: Checkpoint) -> Iterator[Finding]:
    from mlx_assay.upstream.mlx_vlm.drafts import open_drafter, pair_with_target

    folder.download()
    for name in filter(is_draft_file, folder.source.files):
        folder.source.path(name)
    place, drafter = folder.source.path(CONFIG).parent, None
    try:
        drafter, kind = open_drafter(place / DRAFT_FOLDER)
        pair_with_target(drafter, kind, place)
    # Its loaders check little, and so a bad file ends in any kind of error.
    except Exception as error:
        logger.debug("The traceback:", exc_info=True)
        raised = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if drafter is None:
            yield failed(DRAFT_FOLDER, KIND, f"mlx-vlm cannot open the draft head ({raised}).")
        else:
            yield Finding("warning", DRAFT_FOLDER, f"mlx-vlm cannot draft for this model ({raised}).", KIND)


def _compared(context: Context, ours: DraftHead, original: DraftHead) -> Finding:
    """The head's function with the source's weights, and then its drafts with the folder's."""
    from mlx_assay.reference.draft import best_tokens, head_inputs, head_states, knows_head
    from mlx_assay.reference.model import open_reference

    source = with_head_file(context.pair.source.checkpoint)
    if not knows_head(source):
        cause = "The draft head's weights are the source's. With no reference in PyTorch, it was not run."
        return Finding("warning", DRAFT_FOLDER, cause, KIND)
    model = open_reference(source, trust_remote_code=context.options.trust_remote_code)
    probes = context.probes.windows[:_TEXTS] or [context.probes.first]
    inputs = head_inputs(model, [probe.ids[:_TOKENS] for probe in probes])
    twin = _states(ours, original.weights, inputs)
    # An MLX source's head is in MLX's layout already, so only MLX runs it.
    is_split = source.is_mlx or has_draft_folder(source)
    expected = _states(original, original.weights, inputs) if is_split else _rows(head_states(source, inputs))
    error = _error(twin, expected)
    known = None if error <= _MOST_ERROR else fixes_for(source.config["model_type"]).draft_deviation
    # Where mlx-vlm is known to depart, the folder's head must still be the one that it makes of the source.
    if known:
        error = _error(twin, _states(original, original.weights, inputs))
    if not error <= _MOST_ERROR:
        cause = (
            f"With the source's weights, the draft head's states are {error:.2g} of their size from "
            f"the source head's. Check {DRAFT_FOLDER}/{CONFIG}, or delete {DRAFT_FOLDER}/ to go without it."
        )
        return failed(DRAFT_FOLDER, KIND, cause, error)
    both = np.concatenate([expected, _states(ours, ours.weights, inputs)])
    wanted, drafted = np.split(best_tokens(model, both), 2)
    agreement = float(np.mean(wanted == drafted))
    same = f"It drafts the same token at {agreement:.1%} of {len(wanted):,} positions."
    if known:
        return Finding(
            "warning", DRAFT_FOLDER, f"In the draft head, mlx-vlm {known}. {same}", KIND, agreement
        )
    cause = (
        f"The draft head computes what the source's does in {'MLX' if is_split else 'PyTorch'}, "
        f"to {error:.0e}. {same}"
    )
    return Finding("passed", DRAFT_FOLDER, cause, KIND, agreement)


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    return float(np.quantile(errors, _SHARE_COMPARED))


def _states(head: DraftHead, weights: Mapping[str, LazyTensor], inputs: Sequence["HeadInputs"]) -> np.ndarray:
    """mlx-vlm's drafter for this head's config, in float32 with these weights."""
    from mlx_assay.upstream.mlx_vlm.drafts import build_drafter, drafted_states

    model = build_drafter(head.config)
    model.load_weights([(name, as_parameter(tensor).array()) for name, tensor in weights.items()])
    model.eval()
    return _rows([np.array(drafted_states(model, *map(mx.array, given))) for given in inputs])


def _rows(states: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(states, axis=1)[0]
