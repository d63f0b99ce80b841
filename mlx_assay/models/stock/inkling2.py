"""Inkling 2: transformers has renamed several of the keys that it was released with."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, with_keys

_RELEASED = {
    "text_config": {"moe_intermediate_size": "intermediate_size", "conv_kernel_size": "sconv_kernel_size"},
    "vision_config": {"patch_size": "native_patch_size", "spatial_merge_size": "adapter_merge_size"},
}


def spelled(config: Config) -> Config:
    for section, names in _RELEASED.items():
        given = config.get(section) or {}
        config = with_keys(config, section, **{old: given[new] for new, old in names.items() if new in given})
    return config


FIXES = Fixes(spell_for_vlm=spelled)
