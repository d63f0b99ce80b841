"""Tiny vision-language models of other families, as transformers 5 saves them."""

import json

import torch
import transformers

from tests import tiny
from tests.models.vision import made

TEXT = tiny.SIZES | {"model_type": "llama", "rope_theta": 5e4}
TOWER = made.TOWER | {"image_size": 56, "patch_size": 14}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
SQUARE = {"size": {"height": 56, "width": 56}}
GRIDS = [[56, 112], [112, 56], [112, 112]]
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_TAG = "<|vision_start|><|image_pad|><|vision_end|>"
# mlx-vlm has these as constants.
MINICPM_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"} | {
    f"{name}_{end}_token": f"<{slash}{name}>"
    for name in ("image", "slice", "image_id")
    for end, slash in (("start", ""), ("end", "/"))
}


def idefics(prefix):
    return {
        "config": {"text_config": TEXT, "vision_config": TOWER, "scale_factor": 2, "pad_token_id": 2},
        "processor": {"processor_class": f"{prefix}Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": f"{prefix}ImageProcessor",
            "size": {"longest_edge": 112},
            "max_image_size": {"longest_edge": 56},
        },
    }


def qwen(text_type, processor, vision, experts=None, **rope):
    rope = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 6, 6], **rope}
    text = tiny.SIZES | {"model_type": text_type, "rope_parameters": rope, "head_dim": 32}
    return {
        "config": {
            "text_config": text | (experts or {}),
            "vision_config": {"depth": 2, "num_heads": 2, "patch_size": 14} | vision,
        },
        "processor": {"processor_class": processor},
        "images": {"image_processor_type": "Qwen2VLImageProcessor"},
        "tokens": QWEN_TOKENS,
        "tag": QWEN_TAG,
    }


LINEAR_HEADS = {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
LINEAR_HEADS |= {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 128, "out_hidden_size": 128}
MAKERS = {
    "idefics3": idefics("Idefics3"),
    "smolvlm": idefics("SmolVLM"),
    "llava_next": {
        "config": {"text_config": TEXT, "vision_config": TOWER, "image_grid_pinpoints": GRIDS},
        "processor": {
            "patch_size": 14,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "images": {
            "image_processor_type": "LlavaNextImageProcessor",
            "size": {"shortest_edge": 56},
            "crop_size": 56,
            "image_grid_pinpoints": GRIDS,
        },
    },
    "qwen2_vl": qwen("qwen2_vl_text", "Qwen2VLProcessor", {"embed_dim": 64, "hidden_size": 128}),
    "qwen2_5_vl": qwen("qwen2_5_vl_text", "Qwen2_5_VLProcessor", QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": qwen(
        "qwen3_vl_text",
        "Qwen3VLProcessor",
        QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        mrope_interleaved=True,
    ),
    "qwen3_vl_moe": qwen(
        "qwen3_vl_moe_text",
        "Qwen3VLProcessor",
        QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        mrope_interleaved=True,
    ),
    "qwen3_5": qwen(
        "qwen3_5_text",
        "Qwen3VLProcessor",
        QWEN_TOWER | {"num_position_embeddings": 16},
        {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2} | LINEAR_HEADS,
        mrope_interleaved=True,
        partial_rotary_factor=1.0,
    ),
    "gemma3": {
        "config": {
            "text_config": tiny.SIZES
            | {"head_dim": 32, "sliding_window": 16, "num_hidden_layers": 6, "query_pre_attn_scalar": 32},
            "vision_config": SIGLIP,
            "mm_tokens_per_image": 4,
        },
        "processor": {"image_seq_length": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", **SQUARE},
        "tokens": {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<eoi>"},
        "tag": "<start_of_image>",
    },
    "paligemma": {
        "config": {
            "text_config": tiny.SIZES | {"model_type": "gemma", "head_dim": 32},
            "vision_config": SIGLIP | {"projection_dim": 128},
            "projection_dim": 128,
            "hidden_size": 128,
        },
        "images": {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 16, **SQUARE},
        "tag": None,
    },
    "mistral3": {
        "config": {
            "text_config": TEXT | {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
            "vision_config": TOWER | {"model_type": "pixtral", "image_size": 224, "hidden_act": "silu"},
        },
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
        "images": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 14,
            "size": {"longest_edge": 224},
        },
        "tokens": {
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        "tag": "[IMG]",
    },
}


def save(folder, model_type, case=None):
    if model_type == "llava":
        return made.save_llava(folder)
    case = case or MAKERS[model_type]
    tokens = case.get("tokens", {"image_token": "<image>"})
    made.save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(case["config"])), **ids)
    torch.manual_seed(0)
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(case.get("processor", {})))
    (folder / "preprocessor_config.json").write_text(json.dumps(case["images"]))
    (folder / "chat_template.jinja").unlink()
    if tag := case.get("tag", "<image>"):
        (folder / "chat_template.jinja").write_text(made.LLAVA_TEMPLATE.replace("<image>", tag))
    return folder
