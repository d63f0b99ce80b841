"""Random edits of an MLX folder, for the mutation sweep. Each returns a line that says what it did."""

import json
import math
import re
from pathlib import Path
from random import Random
from typing import Any

import mlx.core as mx
import numpy as np

_VALUE_EDITS = ("zeroed", "scaled", "negated", "shifted", "noised", "swapped", "copied", "rolled", "shuffled")
_FILE_EDITS = ("bit flips", "dropped", "duplicated", "stale copy", "exchanged", "transposed")
# What a slip or a careless merge leaves in a template that still compiles.
_NEAR_WORDS = (
    *(("and", "or"), ("==", "!=", ">="), ("first", "last"), ("not", ""), ("0", "1", "2"), ("-", "")),
    *(("user", "assistant", "system", "tool"), ("trim", "lower", "string"), ("\\n", " ", "")),
)


def edit_tensor(folder: Path, random: Random) -> str:
    path = random.choice(sorted(folder.glob("model*.safetensors")))
    tensors, metadata = mx.load(str(path), return_metadata=True)
    mx.eval(tensors)
    name, how = random.choice(sorted(tensors)), random.choice(_VALUE_EDITS * 2 + _FILE_EDITS)
    value, noise = tensors[name], np.random.default_rng(random.getrandbits(32))
    if how in _VALUE_EDITS:
        how = _edit_values(tensors, name, how, _width(folder, name), random, noise)
    elif how == "bit flips":
        raw, count = np.array(value.view(mx.uint8)), random.choice([1, 1, 4, 32])
        raw.flat[noise.integers(raw.size, size=count)] ^= (1 << noise.integers(8, size=count)).astype("uint8")
        tensors[name], how = mx.array(raw).view(value.dtype), f"{count} bit flips"
    elif how == "dropped":
        del tensors[name]
    elif how == "duplicated":
        tensors[other := re.sub(r"\d+|$", "9", name, count=1)] = value
        how = f"duplicated as {other}"
    elif how == "stale copy":
        path, tensors = folder / "model-old.safetensors", {name: mx.roll(value, 1, axis=0)}
    elif how == "exchanged":
        kind = name.rpartition(".")[2]
        alike = [key for key in sorted(tensors) if key.endswith(kind) and tensors[key].shape == value.shape]
        other = random.choice([key for key in alike if key != name] or alike)
        whole = random.random() < 0.7
        for part in ("weight", "scales", "biases") if whole else (kind,):
            first, second = (f"{key.rpartition('.')[0]}.{part}" for key in (name, other))
            if first in tensors and second in tensors:
                tensors[first], tensors[second] = tensors[second], tensors[first]
        how = f"exchanged with {other}" + " (whole modules)" * whole
    else:
        tensors[name] = mx.contiguous(value.T).reshape(value.shape)
    mx.save_safetensors(str(path), tensors, metadata)
    return f"{name}: {how}"


def _width(folder: Path, name: str) -> dict[str, int]:
    widths = json.loads((folder / "config.json").read_text()).get("quantization", {})
    width = widths.get(name.rpartition(".")[0]) or widths
    return {key: width[key] for key in ("group_size", "bits") if key in width}


def _edit_values(
    tensors: dict[str, mx.array], name: str, how: str, width: dict, random: Random, noise: np.random.Generator
) -> str:
    """Codes are decoded, edited and rounded again, as by a faulty converter. Floats change in place."""
    names = [name]
    if is_coded := tensors[name].dtype == mx.uint32:
        names += [name.removesuffix("weight") + part for part in ("scales", "biases")]
    parts = [tensors[key] for key in names]
    old = np.array((mx.dequantize(*parts, **width) if is_coded else parts[0]).astype(mx.float32))
    new = old.copy()
    unit = random.choice(["tensor", "rows", "rows", "columns"] + ["experts"] * 3 * (old.ndim == 3))
    view = {"experts": new, "columns": new.reshape(-1, old.shape[-1]).T}.get(unit)
    if view is None:
        view = new.reshape(-1, old.shape[-1] if old.ndim > 1 else 1)
    count = len(view) if unit == "tensor" else 1 if unit == "experts" else random.choice([1, 1, 2, 16])
    count = min(count, len(view))
    here, there = (random.randrange(len(view) - count + 1) for _ in range(2))
    chosen, other = view[here : here + count], view[there : there + count]
    amount = math.exp(random.uniform(math.log(0.1), math.log(10)))
    match how:
        case "zeroed":
            chosen[:] = 0
        case "scaled":
            chosen *= amount
        case "negated":
            chosen *= -1
        case "shifted":
            chosen += amount * old.std()
        case "noised":
            chosen += amount * old.std() * noise.standard_normal(chosen.shape)
        case "swapped":
            chosen[:], other[:] = other.copy(), chosen.copy()
        case "copied":
            chosen[:] = other.copy()
        case "rolled":
            chosen[:] = np.roll(chosen, 1)
        case "shuffled":
            chosen[:] = noise.permutation(chosen, axis=0 if count > 1 else -1)
    edited = mx.array(new).astype(parts[-1].dtype)
    is_changed = mx.array((new != old).any(-1, keepdims=True))
    made = mx.quantize(edited, **width) if is_coded else [edited]
    tensors |= {key: mx.where(is_changed, part, tensors[key]) for key, part in zip(names, made, strict=True)}
    where = "all" if unit == "tensor" else f"{unit} {here}:{here + count}"
    detail = f" by {amount:.2f}" if how in ("scaled", "shifted", "noised") else ""
    return f"{where} {how}{detail}" + f" (other: {there})" * (how in ("swapped", "copied"))


def edit_json(folder: Path, random: Random) -> str:
    """A walk from the top picks the key, so that a vocabulary does not crowd out the settings."""
    # Most keys that a runtime reads are in these two.
    files = sorted(folder.glob("*.json")) + [folder / "config.json", folder / "tokenizer.json"] * 2
    path = random.choice(files)
    holder = content = json.loads(path.read_text(encoding="utf-8"))
    trail = []
    while True:
        keys = sorted(holder) if isinstance(holder, dict) else list(range(len(holder)))
        trail.append(key := random.choice(keys))
        if not (holder[key] and isinstance(holder[key], dict | list)) or random.random() < 0.15:
            break
        holder = holder[key]
    was, draw = holder[key], random.random()
    if draw < 0.3:
        del holder[key]
        how = "deleted"
    elif draw < 0.45 and (alike := [k for k in keys if k != key and type(holder[k]) is type(was)]):
        other = random.choice(alike)
        holder[key], holder[other] = holder[other], was
        how = f"swapped with {other!r}"
    else:
        holder[key] = _changed(was, random)
        how = f"{was!r:.60} became {holder[key]!r:.60}"
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2), encoding="utf-8")
    return f"{path.name} {trail}: {how}"


def _changed(value: Any, random: Random) -> Any:
    match value:
        case bool():
            return not value
        case int():
            return random.choice([value + 1, value - 1, value * 2, value // 2, value * 8, None])
        case float():
            return value * random.choice([0, 0.1, 0.5, 0.9, 1.1, 2, 10, 1000])
        case str():
            return _edit_span(value, random)[0] if value else "x"
        case None:
            return random.choice([True, 1, 64, 0.5, "x"])
        case list():
            return random.choice([value[::-1], value[1:], value[:-1], value + value[:1], None])
    return random.choice([None, {}])


def _edit_span(text: str, random: Random) -> tuple[str, str]:
    """Two in three spans are one word or sign, since a longer cut seldom leaves a template that compiles."""
    pieces = list(re.finditer(r"\\n|\w+|[=!>]=|\S", text)) or list(re.finditer(r"\s", text))
    near = [(piece, words) for piece in pieces for words in _NEAR_WORDS if piece[0] in words]
    draw = random.random()
    if draw < 1 / 3 and near:
        piece, words = random.choice(near)
        (start, stop), new = piece.span(), random.choice([word for word in words if word != piece[0]])
    else:
        start, stop = random.choice(pieces).span()
        stop = stop if draw < 2 / 3 else min(len(text), start + random.randint(1, 120))
        old = text[start:stop]
        new = random.choice(["", "", old * 2, old + " ", old.swapcase(), random.choice(pieces)[0]])
    how = f"after {text[max(0, start - 30) : start]!r}, {text[start:stop]!r:.60} became {new!r:.60}"
    return text[:start] + new + text[stop:], how


def edit_template(folder: Path, random: Random) -> str:
    if (path := folder / "chat_template.jinja").exists():
        text, how = _edit_span(path.read_text(encoding="utf-8"), random)
    else:
        config = json.loads((path := folder / "tokenizer_config.json").read_text(encoding="utf-8"))
        config["chat_template"], how = _edit_span(config["chat_template"], random)
        text = json.dumps(config)
    path.write_text(text, encoding="utf-8")
    return f"{path.name}: {how}"
