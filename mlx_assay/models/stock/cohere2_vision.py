"""Command A Vision runs on Aya Vision's definition, which has another name for the image token."""

from mlx_assay.models.fixes import Fixes, unless_given

FIXES = Fixes(
    spell_for_vlm=lambda config: (
        config | unless_given(config, image_token_index=config.get("image_token_id", 255036))
    )
)
