"""LongCat-Flash: mlx-lm needs four settings that transformers fixes in code."""

from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)

FIXES = Fixes(
    spell=lambda config: unless_given(
        config,
        attention_method="MLA",
        zero_expert_type="identity",
        mla_scale_q_lora=True,
        mla_scale_kv_lora=True,
    )
)
