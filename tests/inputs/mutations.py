"""Spoil one file of a checkpoint at random. Whatever comes of it must convert or be refused."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from tests import tiny
from tests.adapters.made import save_peft
from tests.inputs.checks import edited_tensors
from tests.models import heads
from tests.models.vision import others

MAKERS = np.load(Path(__file__).with_name("data") / "makers.npz")
DOWN = "model.layers.0.mlp.down_proj"
BITSANDBYTES = ("bnb-nf4-double", "bnb-fp4", "bnb-int8")
NARROW = {"hidden_size": 32, "intermediate_size": 128}
ADAPTERS = {
    "lora": {"lora_bias": True, "rank_pattern": {"v_proj": 2}},
    "pissa": {"init_lora_weights": "pissa", "use_dora": True, "target_modules": ["embed_tokens", "q_proj"]},
    "ia3": {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
}
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 32, 1000, 2**20, 2**31 - 1, 2**31, 2**63, 10**30),
    *(0.5, -0.0, 1e308, float("nan"), float("inf")),
    *("", "x", "F16", "I32", "U8", "yarn", "longrope", "llama", "gptq", "../x", "\0", "\ud800", "ｌｌａｍａ"),
    *([], [0], [[]], [1, 2, 3], [2**31 - 1, 0], ["x"], [None], {}, {"x": {}}, {"__float__": "x"}),
]
KEYS = [
    *("text_config", "vision_config", "quantization", "quantization_config", "architectures", "eos_token_id"),
    *("rope_scaling", "rope_theta", "rope_type", "factor", "partial_rotary_factor"),
    *("layer_types", "head_dim", "sliding_window", "torch_dtype", "num_experts"),
]


def put_sample(folder, name):
    """Give a narrow model one weight as its format's own code packed it. Returns what that code reads."""
    parts = safetensors.torch.load(MAKERS[name].tobytes())
    expected = parts.pop("expected")
    with edited_tensors(folder) as tensors:
        del tensors[f"{DOWN}.weight"]
        tensors |= {f"{DOWN}.{key}": part for key, part in parts.items()}
    tiny.edit_json(folder / "config.json", quantization_config=json.loads(MAKERS[f"{name}.json"].item()))
    return expected


def save_seeds(root):
    """One small checkpoint for each reader."""
    tiny.save_model(root / "sharded", shard_size="80KB", **NARROW)
    for family in ("qwen2", "phi3", "mixtral", "phimoe"):
        tiny.save_model(root / family, family, tie_word_embeddings=family == "qwen2", **NARROW)
    for name in ("gptq-4", "gptq-4-act-order", "awq-4", "w4a16_asym", "fp8_block", "nvfp4a16", *BITSANDBYTES):
        put_sample(shutil.copytree(root / "qwen2", root / name), name)
    for name, is_zip in (("zip", True), ("legacy", False)):
        weights = shutil.copytree(root / "qwen2", root / name) / "model.safetensors"
        state = safetensors.torch.load_file(weights)
        torch.save(state, weights.with_name("pytorch_model.bin"), _use_new_zipfile_serialization=is_zip)
        weights.unlink()
    convert(root / "mixtral", root / "mlx", bits=4, group_size=32)
    tiny.edit_json(
        shutil.copytree(root / "gptq-4", root / "undeclared") / "config.json", drop=["quantization_config"]
    )
    with edited_tensors(shutil.copytree(root / "qwen2", root / "wrapped")) as tensors:
        # On a grid too.
        tensors |= {
            f"module.policy.{name}": (20 * tensors.pop(name)).round().clamp(-7, 7) / 20
            for name in list(tensors)
        }
    heads.save(root / "drafting", "mellum")
    with edited_tensors(others.save(root / "stripped", "llava")) as tensors:
        for name in [name for name in tensors if "vision" in name]:
            del tensors[name]
    for name, settings in ADAPTERS.items():
        save_peft(root / name, root / "qwen2", **settings)
    return sorted(root.iterdir())


def _mutated_json(text, random):
    value = json.loads(text)
    for _ in range(random.choice([1, 1, 2, 3])):
        parent = value
        while parent:
            key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            # Settings lie in the few nested parts, so those are taken more often.
            nested = [
                name for name in ("quantization_config", "quantization", "weight_map") if name in parent
            ]
            key = nested[0] if nested and isinstance(parent, dict) and random.random() < 0.5 else key
            if isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.85:
                parent = parent[key]
                continue
            new, action = json.loads(json.dumps(random.choice(VALUES))), random.randrange(8)
            if action == 0:
                del parent[key]
            elif action == 1 and isinstance(parent, dict):
                parent[random.choice(KEYS)] = new
            elif action == 2 and isinstance(parent, dict):
                parent[random.choice([*parent, f"{key}.x", key[1:]])] = parent.pop(key)
            elif action == 3 and isinstance(parent, list):
                parent.reverse()
            else:
                parent[key] = new
            break
    return json.dumps(value).encode()


def _mutated_bytes(content, span, random):
    at = random.randrange(*span)
    noise = random.randbytes(random.choice([1, 1, 1, 4]))
    replaced = content[:at] + noise + content[at + len(noise) :]
    return random.choice([replaced, replaced, replaced, content[:at], content[:at] + noise + content[at:]])


def _mutated(name, content, random):
    if name.endswith(".bin"):
        return _mutated_bytes(
            content, random.choice([(0, 4000), (len(content) - 2500, len(content))]), random
        )
    end = 8 + int.from_bytes(content[:8], "little") if name.endswith(".safetensors") else len(content)
    # bitsandbytes keeps JSON of its own among the tensors' bytes.
    if (state := content.find(b'{"quant_type"', end)) > 0 and random.random() < 0.3:
        old = content[state : content.index(b"}", state) + 1]
        new = json.dumps(json.loads(_mutated_json(old, random)), separators=(",", ":")).encode()
        return content.replace(old, new.ljust(len(old))[: len(old)])
    if random.random() < 0.15:
        return _mutated_bytes(content, (0, end), random)
    if name.endswith(".json"):
        return _mutated_json(content, random)
    header = _mutated_json(content[8:end], random)
    return len(header).to_bytes(8, "little") + header + content[end:]


def converts(seed, output, random):
    """False if it is refused. Any other exception is a fault."""
    files = [
        file
        for file in sorted(seed.iterdir())
        if "model" in file.name or file.name == "generation_config.json"
    ]
    source, adapter = (seed.with_name("qwen2"), str(seed)) if seed.name in ADAPTERS else (seed, None)
    file = (
        seed / ("adapter_config.json" if adapter else "config.json")
        if random.random() < 0.5
        else random.choice(files)
    )
    content = file.read_bytes()
    file.write_bytes(_mutated(file.name, content, random))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            convert(source, output, adapter=adapter, **random.choice([{}, {"bits": 4}, {"dequantize": True}]))
    except InputError:
        assert not output.exists()
        return False
    finally:
        file.write_bytes(content)
    shutil.rmtree(output)
    return True
