"""Tiny vision checkpoints with the real ones' tensor names, and pictures to show them."""

import json
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import processors

from tests import tiny
from tests.models import phi

TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 1}
SHALLOW_VIT_L = {
    "hidden_size": 1024,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
}
VISION = "model.vision_embed_tokens."
LLAVA_TEMPLATE = (
    "<s>{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save_tokenizer(folder, template="<s> $A"):
    """The byte tokenizer, which here adds BOS as Phi's does."""
    tiny.save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    special = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, None, special)
    tokenizer.save_pretrained(folder)


def save_phi3_v(folder, *, tower=TOWER, crops=4, limit=1024, dtype=torch.float32, **overrides):
    """Microsoft's layout and config. `limit` is LongRoPE's."""
    settings = {"original_max_position_embeddings": limit, "max_position_embeddings": 32 * limit}
    rope = phi.longrope() | {"type": "su"}
    phi.save(folder, rope=rope, **(settings | {"sliding_window": 64 * limit} | overrides))
    weights = load_file(folder / "model.safetensors")
    hidden, merged = weights["model.norm.weight"].numel(), 4 * tower["hidden_size"]

    torch.manual_seed(1)
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=336, patch_size=14, **tower))
    projection = torch.nn.Sequential(
        torch.nn.Linear(merged, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, hidden)
    )
    for prefix, part in (("img_processor.vision_model.", clip), ("img_projection.", projection)):
        weights |= tiny.randomize(part, seed=1).state_dict(prefix=VISION + prefix)
    weights |= {f"{VISION}glb_GN": torch.randn(1, 1, merged), f"{VISION}sub_GN": torch.randn(1, 1, 1, merged)}
    weights = {name: weight.to(dtype) for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    save_tokenizer(folder)
    tiny.edit_json(
        folder / "config.json",
        drop=["dtype"],
        torch_dtype=str(dtype).removeprefix("torch."),
        model_type="phi3_v",
        architectures=["Phi3VForCausalLM"],
        auto_map={
            "AutoConfig": "configuration_phi3_v.Phi3VConfig",
            "AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM",
        },
        _attn_implementation="flash_attention_2",
        embd_layer={"embedding_cls": "image", "hd_transform_order": "sub_glb", "projection_cls": "mlp"},
        img_processor={"name": "clip_vision_model", "image_dim_out": merged // 4, "num_img_tokens": 144},
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"num_crops": crops, "num_img_tokens": 144}))
    return folder


@contextmanager
def shallow_stock_tower():
    """mlx-vlm has the sizes of Phi-3-Vision's tower as constants. Only its depth and inner width change."""
    from mlx_vlm.models.phi3_v import VisionModel

    with mock.patch.multiple(VisionModel.CLIP_VIT_LARGE_PATCH14_336_CONFIG, **SHALLOW_VIT_L):
        yield


def save_clip(folder, kind="CLIPModel", **text):
    """`kind` is transformers' class: the whole model, or a tower with or without its projection."""
    vision = TOWER | {"num_attention_heads": 2, "image_size": 56, "patch_size": 14, "projection_dim": 32}
    if kind == "CLIPModel":
        text = TOWER | {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1, "hidden_act": "gelu"} | text
        config = transformers.CLIPConfig(vision_config=vision, text_config=text, projection_dim=32)
    else:
        config = transformers.CLIPVisionConfig(**vision)
    torch.manual_seed(0)
    tiny.randomize(getattr(transformers, kind)(config)).save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56).save_pretrained(folder)
    if kind == "CLIPModel":
        save_tokenizer(folder, "<s> $A </s>")
    return folder


def save_llava(folder, **overrides):
    """As transformers 5 saves it, with a RoPE base that is not mlx-vlm's default."""
    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens={"image_token": "<image>"}
    )
    config = transformers.LlavaConfig(
        vision_config=TOWER | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14},
        text_config=tiny.SIZES | {"model_type": "llama", "rope_theta": 5e4},
        image_token_index=tokenizer.image_token_id,
        **overrides,
    )
    torch.manual_seed(0)
    tiny.randomize(transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    ).save_pretrained(folder)
    return folder
