"""Faults that porters really make, each with the place and the cause that a report should give."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import torch

from mlx_assay.convert import convert
from tests import tiny
from tests.models import phi
from tests.models.vision import made

_THREE = {"num_hidden_layers": 3}
_GRANITE = {"num_local_experts": 8, "intermediate_size": 64, "attention_multiplier": 0.17}
SOURCES = {
    "llama": lambda path: tiny.save_model(path, dtype=torch.bfloat16, **_THREE),
    "phi3": lambda path: phi.save(path, **_THREE),
    "phimoe": lambda path: phi.save(path, "phimoe", **_THREE),
    "phi3_v": lambda path: made.save_phi3_v(path, limit=48, crops=1, **_THREE),
    "qwen2": lambda path: tiny.save_model(path, "qwen2", **_THREE),
    "granitemoe": lambda path: tiny.save_model(path, "granitemoe", **_GRANITE, **_THREE),
}
L1, L2 = "model.layers.1", "model.layers.2"
EXPERTS = f"{L1}.block_sparse_moe.switch_mlp"
TOWER = f"{made.VISION}img_processor.vision_model"


class Workshop:
    """Sources and sound folders, each made once."""

    def __init__(self, root):
        self.root = root

    def source(self, family):
        path = self.root / family
        return path if path.exists() else SOURCES[family](path)

    def sound(self, family, bits=None):
        path = self.root / f"{family}-{bits or 'float'}"
        return path if path.exists() else convert(self.source(family), path, bits=bits).folder

    def broken(self, family, bits, inject, path, start=None, *, record=True):
        """Without its record, the folder is as another tool's, and `verify` needs its source."""
        folder = Folder(shutil.copytree(start or self.sound(family, bits), path), self.sound(family))
        inject(folder)
        folder.save()
        if not record:
            (path / "conversion.json").unlink()
        return path


class Folder:
    """`folder[name]` reads a float, and quantizes it on writing if the folder does, as a converter would."""

    def __init__(self, path, floats):
        self.path, self.floats = path, mx.load(str(floats / "model.safetensors"))
        self.stored = mx.load(str(path / "model.safetensors"))
        mx.eval(self.stored)
        self.config = json.loads((path / "config.json").read_text())

    def __getitem__(self, name):
        return self.floats[name]

    def __setitem__(self, name, value):
        module, value = name.removesuffix(".weight"), mx.contiguous(value.astype(self.floats[name].dtype))
        if f"{module}.scales" not in self.stored:
            self.stored[name] = value
            return
        width = self.config["quantization"].get(module) or self.config["quantization"]
        parts = mx.quantize(value, width["group_size"], width["bits"])
        self.stored |= dict(zip((name, f"{module}.scales", f"{module}.biases"), parts, strict=True))

    def drop(self, module):
        self.stored = {name: value for name, value in self.stored.items() if not name.startswith(module)}

    def save(self):
        mx.save_safetensors(str(self.path / "model.safetensors"), self.stored, {"format": "mlx"})
        (self.path / "model.safetensors.index.json").unlink()
        (self.path / "config.json").write_text(json.dumps(self.config))


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[Folder], None]
    layer: int | None
    modules: tuple[str, ...]
    """Any of these is the right place."""
    kind: str
    words: str
    needs: str = ""
    """A tensor, config key or file that a folder must have for this fault."""
    families: tuple[str, ...] = tuple(SOURCES)

    def applies(self, family, folder):
        names = [
            *mx.load(str(folder / "model.safetensors")),
            *json.loads((folder / "config.json").read_text()),
        ]
        return family in self.families and (not self.needs or self.needs in names)


def tensor(name, parameter, change, kind, words, **more):
    module = parameter.removesuffix(".weight").removesuffix(".bias")
    layer = int(module.split(".")[2]) if module.startswith("model.layers") else None

    def inject(folder):
        folder[parameter] = change(folder[parameter])

    return Fault(name, inject, layer, (module,), kind, words, parameter, **more)


def swap(name, first, second, layer=1):
    def inject(folder):
        folder[f"{first}.weight"], folder[f"{second}.weight"] = (
            folder[f"{second}.weight"],
            folder[f"{first}.weight"],
        )

    return Fault(name, inject, layer, (first, second), "swapped", "swapped", f"{first}.weight")


def setting(name, key, change, *modules, words=None, **more):
    def inject(folder):
        folder.config[key] = change(folder.config[key]) if callable(change) else change

    modules = tuple(f"model.layers.0.{module}".removesuffix(".") for module in modules)
    return Fault(name, inject, 0, modules, "config", words or key, key, **more)


def packed(name, change, words):
    module = f"{L1}.self_attn.o_proj"

    def inject(folder):
        parts = change(folder.stored[f"{module}.scales"], folder.stored[f"{module}.biases"])
        folder.stored[f"{module}.scales"], folder.stored[f"{module}.biases"] = parts

    return Fault(name, inject, 1, (module,), "metadata", words, f"{module}.scales")


def companion(name, file, change, module, kind, words, **more):
    return Fault(name, lambda folder: change(folder.path / file), None, (module,), kind, words, **more)


def _with(index, value):
    def change(weight):
        weight = mx.array(weight)
        weight[index] = value
        return weight

    return change


def _interleaved(weight, head=32):
    return weight.reshape(-1, 2, head // 2, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


def _every_norm_plus_one(folder):
    for name in folder.floats:
        if name.startswith("model.layers") and name.endswith("norm.weight"):
            folder[name] = folder[name] + 1


def _misorder_experts(folder):
    for part in ("gate", "up", "down"):
        name = f"{EXPERTS}.{part}_proj.weight"
        folder[name] = mx.concatenate([folder[name][1::-1], folder[name][2:]])


def _tie(folder):
    folder.drop("lm_head")
    folder.config["tie_word_embeddings"] = True


def _copy_embedding(folder):
    folder["lm_head.weight"] = folder["model.embed_tokens.weight"]


def _list_wrong_width(folder):
    folder.config["quantization"][f"{L1}.self_attn.o_proj"] = {"bits": 8, "group_size": 32}


def _swap_ids(path):
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(content))


def _swap_factors(rope):
    return rope | {"short_factor": rope["long_factor"], "long_factor": rope["short_factor"]}


_OURS, _PHI = ("llama", "phi3", "phimoe", "phi3_v"), ("phi3", "phimoe", "phi3_v")
_O, _NORM = f"{L1}.self_attn.o_proj.weight", f"{L1}.post_attention_layernorm.weight"
_STACKS = tuple(f"{EXPERTS}.{part}_proj" for part in ("gate", "up", "down"))
_HEAD = (None, ("lm_head",), "head", "head")
FAULTS = [
    setting("rope base", "rope_theta", 5e4, "self_attn"),
    setting("rope scaling lost", "rope_scaling", None, "self_attn", families=_PHI),
    setting(
        "longrope factors swapped", "rope_scaling", _swap_factors, "self_attn", words="_factor", families=_PHI
    ),
    setting(
        "longrope limit", "original_max_position_embeddings", 256, "self_attn", families=("phi3", "phi3_v")
    ),
    setting("window lost", "sliding_window", None, "self_attn", families=("phi3", "phimoe")),
    setting("window off by one", "sliding_window", 21, "self_attn", families=("phi3", "phimoe")),
    setting("norm epsilon", "rms_norm_eps", 1e-4, "input_layernorm"),
    setting("activation", "hidden_act", "gelu", "mlp", "block_sparse_moe", families=_OURS),
    setting("experts a token", "num_experts_per_tok", 3, "block_sparse_moe", families=("granitemoe",)),
    setting("router jitter", "router_jitter_noise", 0.3, "block_sparse_moe"),
    setting("residual multiplier", "residual_multiplier", 0.9, ""),
    setting("attention multiplier", "attention_multiplier", 0.2, "self_attn"),
    Fault(
        "logit scale",
        lambda f: f.config.update(logits_scaling=1.1),
        None,
        ("lm_head",),
        "config",
        "logits_scaling",
        "logits_scaling",
    ),
    Fault(
        "layer lost",
        lambda f: (f.drop(L2), f.config.update(num_hidden_layers=2)),
        2,
        (L2,),
        "missing",
        "num_hidden_layers",
    ),
    swap("keys and values swapped", f"{L1}.self_attn.k_proj", f"{L1}.self_attn.v_proj"),
    swap("gate and up swapped", f"{L1}.mlp.gate_proj", f"{L1}.mlp.up_proj"),
    swap("experts' gate and up swapped", *_STACKS[:2]),
    swap("norms swapped", f"{L1}.input_layernorm", f"{L1}.post_attention_layernorm"),
    swap("layers swapped", f"{L1}.self_attn.o_proj", f"{L2}.self_attn.o_proj"),
    tensor("square transposed", _O, lambda w: w.T, "transposed", "transposed"),
    tensor("oblong transposed", f"{L1}.mlp.down_proj.weight", lambda w: w.T, "transposed", "transposed"),
    tensor("rope rows interleaved", f"{L1}.self_attn.q_proj.weight", _interleaved, "permuted", "permuted"),
    tensor(
        "fused halves swapped",
        f"{L1}.mlp.gate_up_proj.weight",
        lambda w: mx.roll(w, len(w) // 2, 0),
        "permuted",
        "halves",
    ),
    tensor(
        "fused qkv misordered",
        f"{L1}.self_attn.qkv_proj.weight",
        lambda w: mx.roll(w, 96, 0),
        "permuted",
        "permuted",
    ),
    tensor("columns permuted", _O, lambda w: mx.roll(w, 32, 1), "permuted", "columns"),
    tensor(
        "router rows permuted", f"{L1}.block_sparse_moe.gate.weight", lambda w: w[::-1], "experts", "experts"
    ),
    Fault(
        "experts misordered", _misorder_experts, 1, _STACKS, "experts", "misordered", f"{_STACKS[0]}.weight"
    ),
    tensor("one expert lost", f"{_STACKS[2]}.weight", _with(3, 0), "zeros", "expert 3"),
    tensor("norm offset", _NORM, lambda w: w + 1, "offset", "+1"),
    tensor("final norm offset", "model.norm.weight", lambda w: w - 1, "offset", "-1"),
    Fault("every norm offset", _every_norm_plus_one, 0, ("model.layers.0.input_layernorm",), "offset", "+1"),
    tensor("norm not loaded", _NORM, mx.ones_like, "constant", "lost"),
    tensor("bias lost", f"{L1}.self_attn.v_proj.bias", mx.zeros_like, "zeros", "zeros"),
    tensor("weight scaled by 1.2", _O, lambda w: w * 1.2, "scaled", "scaled"),
    tensor("embedding scaled", "model.embed_tokens.weight", lambda w: w * 11.3, "scaled", "scaled"),
    tensor("unused token's row lost", "model.embed_tokens.weight", _with(300, 0), "zeros", "300"),
    tensor("NaN", _NORM, _with(5, float("nan")), "nan", "NaN"),
    tensor(
        "noise",
        _O,
        lambda w: w + 0.05 * mx.random.normal(w.shape, key=mx.random.key(0)),
        "unknown",
        "None of",
    ),
    Fault(
        "tensor missing", lambda f: f.drop(_NORM), 1, (_NORM.removesuffix(".weight"),), "missing", "missing"
    ),
    Fault("head lost", lambda f: f.drop("lm_head"), *_HEAD),
    Fault("head tied", _tie, *_HEAD),
    Fault("head holds the embedding", _copy_embedding, *_HEAD),
    packed("scales doubled", lambda scales, biases: (2 * scales, biases), "scales"),
    packed("scales and biases swapped", lambda scales, biases: (biases, scales), "swapped"),
    Fault(
        "wrong width listed",
        _list_wrong_width,
        1,
        (f"{L1}.self_attn.o_proj",),
        "metadata",
        "bits 8",
        "quantization",
    ),
    tensor(
        "tower transposed",
        f"{TOWER}.encoder.layers.1.self_attn.q_proj.weight",
        lambda w: w.T,
        "transposed",
        "transposed",
    ),
    tensor(
        "patch kernel flipped",
        f"{TOWER}.embeddings.patch_embedding.weight",
        lambda w: w.swapaxes(1, 2),
        "transposed",
        "transposed",
    ),
    tensor("projector bias lost", f"{made.VISION}img_projection.2.bias", mx.zeros_like, "zeros", "zeros"),
    companion("token ids", "tokenizer.json", _swap_ids, "tokenizer", "tokenizer", "token ids"),
    companion(
        "chat template",
        "chat_template.jinja",
        lambda p: p.write_text(p.read_text() + " "),
        "chat_template",
        "template",
        "template",
    ),
    companion(
        "stop id",
        "generation_config.json",
        lambda p: tiny.edit_json(p, eos_token_id=70),
        "generation_config.json",
        "stop",
        "70",
    ),
    companion(
        "crops",
        "preprocessor_config.json",
        lambda p: tiny.edit_json(p, num_crops=16),
        "preprocessor_config.json",
        "processor",
        "num_crops",
        families=("phi3_v",),
    ),
]


def grade(fault, report):
    """Whether it failed, at the right place, and with the right cause."""
    found = report.first_divergence
    if report.conversion.passed:
        return False, False, False
    inside = any(found.module.startswith(f"{module}.") for module in fault.modules if module == L2)
    placed = found.layer == fault.layer and (found.module in fault.modules or inside)
    return True, placed, found.kind == fault.kind and fault.words in found.cause
