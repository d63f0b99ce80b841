"""A tiny random checkpoint of any vision family, shrunk from transformers' default config and processor."""

import copy
import inspect
import re

import torch
import transformers
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from tests import tiny
from tests.models.vision import made, others

LAYERS, HIDDEN, TOWER = 4, 256, 128
_SIZES = {
    0: "num_nextn_predict_layers num_mtp_layers mtp_num_hidden_layers",
    1: "n_shared_experts first_k_dense_replace n_group topk_group num_dense_layers",
    2: "num_attention_heads num_heads attention_heads num_key_value_heads num_experts_per_tok top_k_experts "
    "moe_topk linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "num_kv_shared_layers full_attention_interval "
    "swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads",
    4: "num_experts num_local_experts n_routed_experts",
    32: "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim",
    64: "kv_lora_rank q_lora_rank moe_intermediate_size shared_expert_intermediate_size share_expert_dim "
    "shared_intermediate_size moe_hidden_size moe_shared_expert_intermediate_size",
    128: "intermediate_size intermediate_size_mlp dense_intermediate_size mlp_dim",
    256: "out_hidden_size text_hidden_size projector_hidden_size "
    "projection_intermediate_size projection_hidden_dim",
    512: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_DEPTHS = ("num_hidden_layers", "depth", "num_layers", "n_layers")
_VISION_IDS = {"image_start_token": "<|begin_of_image|>", "image_end_token": "<|end_of_image|>"}
_QWEN = {"tokens": others.QWEN_TOKENS, "tag": others.QWEN_TAG, "images": {"patch_size": 16}}
_GLM = {"tokens": _VISION_IDS, "tag": "<|begin_of_image|><|image|><|end_of_image|>"}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {"text_config": _MIXED | {"global_head_dim": 64, "head_dim": 32, "num_kv_shared_layers": 2}}
_SMALL_TILES = {"images": {"size": {"height": 56, "width": 56}, "max_patches": 4}}
_HALF_ROTARY = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [8, 12, 12],
    }
}
_GLM4 = _GLM | {"class": "Glm4vProcessor", "like": "glm4v", "config": {"text_config": _HALF_ROTARY}}
_MOLMO = {
    "config": {"adapter_config": {"vision_feature_layer": [3, 1]}},
    "images": {"max_crops": 1},
    "ids": {"image_patch_id": "<im_patch>"},
    "tokens": {"patch_token": "<im_patch>"},
}
_BART = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def _sections(text=None, tower=None, **top):
    return {
        "config": {key: value for key, value in (("text_config", text), ("vision_config", tower)) if value}
        | top
    }


def _framed(image):
    """mlx-vlm finds a picture's positions by the token before it."""
    tag = others.QWEN_TAG.replace("<|image_pad|>", image)
    return {
        "tokens": others.QWEN_TOKENS | {"image_token": image},
        "tag": tag,
        "ids": {"vision_start_token_id": "<|vision_start|>"},
    }


# The sweep's picture is cut into slices at this resolution.
_MINICPM = _sections(tower={"patch_size": 14}, insert_layer_id=1) | {
    "images": {"scale_resolution": 112},
    "tokens": others.MINICPM_TOKENS,
}


def _rope(*sections):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}


# What a family's defaults leave out or contradict: settings of its config and of its processor.
OVERRIDES = {
    **dict.fromkeys(("qwen3_5_moe", "qwen4", "qwen4_moe"), _QWEN),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm_ocr"), _GLM4),
    "molmo2": _MOLMO,
    "aya_vision": _SMALL_TILES
    | _sections(tower={"image_size": 56})
    | {"processor": {"img_size": 56}, "ids": {"image_token_index": "<|IMG_PATCH|>"}},
    "cohere_compass": _framed("<|IMAGE_PAD|>")
    # mlx-vlm has this normalization as a constant.
    | {"images": {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}}
    | _sections({"rope_parameters": {"full_attention": _rope(22, 22, 20)}}),
    "diffusion_gemma": {
        "class": "Gemma4Processor",
        "like": "gemma4",
        "images": {"max_soft_tokens": 70},
        **_sections(
            _MIXED
            | {"global_head_dim": 64, "head_dim": 32, "num_global_key_value_heads": 2}
            | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
            {"num_hidden_layers": 1, "head_dim": 32},
        ),
    },
    "florence2": {
        "images": {"size": {"height": 64, "width": 64}, "do_center_crop": False, "image_seq_length": 5},
        **_sections(
            {"d_model": HIDDEN}
            | {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in _BART.items()},
            {"depths": [1] * 4, "embed_dim": [32, 64, 128, 256], "projection_dim": HIDDEN},
        ),
    },
    # mlx-vlm has the tower's sizes as constants. The ids past the text's are the towers' own.
    "gemma3n": {
        "weights": 330_000_000,
        "images": {"size": {"height": 256, "width": 256}},
        "tag": "<|image|>",
        **_sections(
            _MIXED
            | {"head_dim": 32, "intermediate_size": [128] * LAYERS, "vocab_size_per_layer_input": 384}
            | {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
            {"hidden_size": 2048, "vocab_offset": 384, "vocab_size": 64},
            audio_config={
                "hidden_size": 64,
                "conf_num_hidden_layers": 1,
                "vocab_offset": 448,
                "vocab_size": 64,
            },
        ),
    },
    # Its attention is not scaled, so a deeper random tower magnifies rounding past the sweep's tolerance.
    "gemma4": {
        "defaults": {"vision_config": {}},
        "config": _GEMMA4 | {"vision_config": {"num_hidden_layers": 1, "head_dim": 32}},
        "images": {"max_soft_tokens": 70},
    },
    "gemma4_unified": {
        "defaults": {"vision_config": {}},
        "config": _GEMMA4,
        "images": {"max_soft_tokens": 70},
    },
    "glm5_next": _GLM
    | {"images": {"max_image_tokens": 32}}
    # On a CPU, mlx-vlm gathers `index_topk` keys and values for each query, however short the prompt.
    | _sections(
        {"layer_types": ["linear_attention", "indexed_attention"] * 2, "index_topk": 512}
        | dict.fromkeys(("qk_head_dim", "qk_nope_head_dim", "v_head_dim"), 32)
    ),
    "granite4_vision": {
        "defaults": {
            "vision_config": {
                "model_type": "siglip_vision_model",
            }
        },
        **_sections(
            {"num_hidden_layers": 5},
            tower={"image_size": 56, "patch_size": 14},
            vision_feature_select_strategy="full",
            qformer_config={"intermediate_size": 3072},
            downsample_rate="2/4",
            deepstack_layer_map=[[-1, 0]],
            image_grid_pinpoints=others.GRIDS,
            spatial_target_layers=[1, 2, 3, 4],
        ),
        "images": {
            key: value for key, value in others.MAKERS["llava_next"]["images"].items() if "type" not in key
        },
        "processor": others.MAKERS["llava_next"]["processor"]
        | {
            "downsample_rate": "2/4",
            "vision_feature_select_strategy": "full",
            "num_additional_image_tokens": 0,
        },
    },
    "hunyuan_vl": _sections({"head_dim": 128, "rope_parameters": _rope(16, 16, 16, 16)})
    | {"tag": "<|image_start|><|image|><|image_end|>"},
    "inkling_mm_model": _sections(tower={"n_layers": 4}),
    "internvl": {
        "images": {
            "size": {"height": 56, "width": 56},
            "image_mean": IMAGENET_DEFAULT_MEAN,
            "image_std": IMAGENET_DEFAULT_STD,
        },
        **_sections(tower={"image_size": [56, 56]}),
        "defaults": {"text_config": {"model_type": "qwen3"}},
        "tokens": {
            "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>",
            "end_image_token": "</img>",
        },
        "ids": {"image_token_id": "<IMG_CONTEXT>"},
        "processor": {"image_seq_length": 4},
    },
    "lfm2_vl": _sections({"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]}),
    "lfm3_vl": {"images": {"patch_size": 16}, "tag": "<|image|>"},
    "granite_docling": {"images": {"fine_route": False}},
    "inkling2": _sections(tower={"intermediate_size": 4 * TOWER}),
    "molmo3": _MOLMO
    | {"tokens": {"image_patch_token": "<im_patch>", "image_low_res_token": "<im_patch>"}}
    | _sections(tower={"head_dim": 64}, adapter_config={"vision_feature_layer": [3, 1], "head_dim": 64}),
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), _MINICPM),
    "llama4": {
        "ids": {"image_token_index": "<|patch|>"},
        "tag": "<|image|>",
        "images": {"size": {"height": 56, "width": 56}, "max_patches": 2},
        **_sections(
            {"moe_layers": [0, 1, 2, 3], "num_experts_per_tok": 1},
            {
                "image_size": 56,
                "intermediate_size": 512,
                "projector_input_dim": 256,
                "projector_output_dim": 256,
                "vision_output_dim": 256,
            },
        ),
    },
    "llava_onevision": {
        "images": {"size": {"height": 56, "width": 56}, "image_grid_pinpoints": others.GRIDS},
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        **_sections(tower={"image_size": 56}, image_grid_pinpoints=others.GRIDS),
    },
    "minimax_m3_vl": _sections({"rotary_dim": 128}, merged_hidden_size=4 * HIDDEN)
    | {"tokens": {"image_token": "]<]image[>[", "video_token": "]<]video[>["}},
    "mistral_large4": {
        "tokens": others.MAKERS["mistral3"]["tokens"],
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
        "images": {"patch_size": 14},
        **_sections({"kv_source_layers": [0, 1, 2, 3], "indexer_types": ["full"] * 4}, {"head_dim": 64}),
    },
    "mllama": {
        "images": {"size": {"height": 56, "width": 56}},
        **_sections(
            {"cross_attention_layers": [1]},
            {
                "image_size": 56,
                "num_global_layers": 1,
                "intermediate_layers_indices": [1],
                "vision_output_dim": 2 * TOWER,
            },
        ),
    },
    "muse_glimmer": _sections(out_hidden_size=4 * TOWER),
    "muse_spark": _sections(out_hidden_size=4 * TOWER, audio_config={"hidden_sizes": [32] * 4})
    | {"tokens": {"image_token": "<|patch|>"}},
    "nemotron_h_omni": {"audio": "ParakeetFeatureExtractor", **_sections({"mamba_num_heads": 8})},
    # mlx-vlm has this width as a constant.
    "paddleocr_vl": _framed("<|image|>") | _sections({"hidden_size": 1024}),
    "qwen4_exp": _QWEN | _sections(_INDEXER),
    "step3p7": _sections({"sliding_window": 16}),
}


def _shrunk(values, widths):
    """`widths` maps the default hidden sizes to the tiny ones, wherever another key repeats them."""
    depth = next((values[key] for key in _DEPTHS if type(values.get(key)) is int), None)
    small = {}
    for key, value in values.items():
        if key in ("per_layer_config", "transformers_version", "id2label", "label2id"):
            continue
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value, widths)
        elif type(value) is int and key in SIZES and value:
            value = SIZES[key]
        elif type(value) is int and key in _DEPTHS:
            value = min(value, LAYERS)
        elif type(value) is int and re.search("(hidden_size|_dim|d_model|width|_features|_channels)$", key):
            value = value if "head" in key else widths.get(value, value)
        elif isinstance(value, list) and depth and len(value) == depth > LAYERS:
            # The first layers as they are if they are of several kinds, and else the first and the last.
            first = value[:LAYERS]
            value = first if first != first[:1] * LAYERS else [value[0], value[-1]] * (LAYERS // 2)
        elif isinstance(value, list) and re.search("(indexes|layers|layer_ids|layer)$", key):
            value = sorted({each % LAYERS for each in value if type(each) is int})[:2] or value
        small[key] = value
    return small


def _merged(values, changes):
    nested = {
        k: _merged(values[k], v) for k, v in changes.items() if k.endswith("_config") and v and values.get(k)
    }
    return values | changes | nested


def _processor(folder, model_type, case):
    stock = getattr(transformers, case.get("class") or processing_auto.PROCESSOR_MAPPING_NAMES[model_type])
    source = inspect.getsource(inspect.getmodule(stock))
    named = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)) | {"image_token"}
    tokens = {
        name: f"<|{name[:-6]}|>"
        for name in sorted(named)
        if name[:3] not in ("bos", "eos", "pad", "add", "unk")
    }
    tokens |= case.get("tokens", {})
    made.save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    literals = set(re.findall(r'"(<[^\s"<>{}]+>|\[IMG\w*\])"', source))
    tokenizer.add_tokens(sorted(literals), special_tokens=True)
    parts = {"tokenizer": tokenizer}
    like = case.get("like", model_type)
    for part in stock.get_attributes():
        if part == "image_processor":
            names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[like]
            parts[part] = getattr(transformers, names.get("pil") or names["torchvision"])(
                **case.get("images", {})
            )
        elif part == "video_processor":
            names = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES
            name = names.get(like) or names["qwen2_vl"]
            parts[part] = getattr(transformers, name["torchvision"] if isinstance(name, dict) else name)()
        elif part != "tokenizer":
            name = case.get("audio") or feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[like]
            parts[part] = getattr(transformers, name)()
    processor = stock(**parts, **case.get("processor", {}))
    tag = case.get("tag") or str(getattr(processor, "image_token", tokens["image_token"]))
    processor.chat_template = made.LLAVA_TEMPLATE.replace("<image>", tag)
    (folder / "chat_template.jinja").unlink()
    processor.save_pretrained(folder)
    return processor


def _with_token_ids(values, processor, spare):
    ids = {}
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("_config"):
            ids[key] = _with_token_ids(value, processor, spare)
        elif (key, value) != ("pad_token_id", 0) and (match := re.fullmatch(r"(\w+_token)_(id|index)", key)):
            token = getattr(processor, match[1], None) or getattr(processor.tokenizer, match[1], None)
            ids[key] = (
                processor.tokenizer.convert_tokens_to_ids(str(token))
                if token
                else value and (value if value < 400 else next(spare))
            )
    return values | ids


def save(folder, model_type):
    if model_type == "llava" or model_type in others.MAKERS:
        template = others.save(folder, model_type) / "chat_template.jinja"
        # mlx-vlm gives Gemma 3's template a message as one string, which the real one takes.
        if model_type == "gemma3":
            plain = "{{ m.content if m.content is string }}{% for part"
            template.write_text(template.read_text().replace("{% for part", plain))
        return folder
    case, config_class = OVERRIDES.get(model_type, {}), transformers.CONFIG_MAPPING[model_type]
    processor = _processor(folder, model_type, case)
    values = config_class(**copy.deepcopy(case.get("defaults", {}))).to_dict()
    text, tower = values["text_config"], values.get("vision_config") or {}
    widths = {tower.get("hidden_size"): TOWER, text.get("hidden_size"): HIDDEN}
    values = _merged(_shrunk(values, widths), copy.deepcopy(case.get("config", {})))
    values = _with_token_ids(values, processor, iter(range(511, 400, -1)))
    for key, token in case.get("ids", {}).items():
        values[key] = processor.tokenizer.convert_tokens_to_ids(token)
    config = config_class.from_dict(values)
    with torch.device("meta"):
        size = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert size < case.get("weights", 60_000_000), f"{size:,} weights are not tiny"
    torch.manual_seed(0)
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder
