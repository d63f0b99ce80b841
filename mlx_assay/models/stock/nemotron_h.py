"""Nemotron-H: mlx-vlm, which drafts for it, knows the kinds of layer only by their earlier names."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes

_EARLIER = {"linear_attention": "mamba", "full_attention": "attention"}


def spell_for_drafts(config: Config) -> Config:
    lists = {key: config.get(key) for key in ("layers_block_type", "mtp_layers_block_type")}
    return {key: [_EARLIER.get(kind, kind) for kind in kinds] for key, kinds in lists.items() if kinds}


FIXES = Fixes(spell_for_drafts=spell_for_drafts)
