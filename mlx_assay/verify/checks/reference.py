"""Is the reference itself right, where our own code decoded the source or merged an adapter into it?"""

from collections.abc import Iterable, Iterator

from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.reference.definition import own_definition
from mlx_assay.reference.second_opinion import Opinion
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed, module_of


def check(context: Context) -> Iterator[Finding]:
    checkpoint = context.pair.source.checkpoint
    if checkpoint.declared is not None and not own_definition(checkpoint):
        cause = (
            f"The source is treated as {checkpoint.config['model_type']} by --model-type, and has no code of "
            "its own. So the reference is that family too, and cannot show that the choice is right."
        )
        yield Finding("warning", "model type", cause)
    while isinstance(source := checkpoint.source, AdaptedSource):
        from mlx_assay.reference.merges import merge_opinions

        trusted = context.options.trust_remote_code
        opinions = merge_opinions(source.base, source.adapter, checkpoint, trust_remote_code=trusted)
        way_out = "Merge the adapter in the library that trained it, and convert the result."
        yield _finding(opinions, "merged adapter", "merge of the adapter", way_out)
        checkpoint = source.base
    if method := checkpoint.decoded_from:
        from mlx_assay.reference.decoders import decoding_opinions

        way_out = "Convert the float model instead."
        yield _finding(decoding_opinions(checkpoint), "decoded source", f"{method} decoder", way_out)


def _finding(opinions: Iterable[Opinion], place: str, code: str, way_out: str) -> Finding:
    agreeing: list[Opinion] = []
    shared: list[Opinion] = []
    for opinion in opinions:
        if opinion.error:
            cause = (
                f"Our {code} and {opinion.by} disagree on {opinion.tensor}, by {opinion.error:.2g} of its "
                f"largest weight. This is a fault of mlx-assay, which the reference shares. {way_out}"
            )
            return failed(module_of(opinion.tensor), "reference", cause, opinion.error)
        (shared if opinion.shared else agreeing).append(opinion)
    if shared:
        more = f" and {len(shared) - 1} more" if len(shared) > 1 else ""
        cause = f"The reference shares our {code} for {shared[0].tensor}{more}. {shared[0].shared}"
        return Finding("warning", place, cause)
    makers = " and ".join(sorted({opinion.by for opinion in agreeing})) or "the files"
    return Finding("passed", place, f"Our {code} agrees with {makers} on all {len(agreeing):,} tensors.")
