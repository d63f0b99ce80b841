"""Find a source's weight files, and read their headers."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mlx_assay.checkpoint.formats.pickled import read_pickled
from mlx_assay.checkpoint.formats.safetensors import read_header
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import read_json
from mlx_assay.errors import InputError

MAX_TENSORS = 1_000_000
_HUB_REQUESTS = 8
# In the order that transformers looks for them.
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")
_UNGATHERED = "holds a training run's shards, which were never gathered."
_OTHER_FORMATS = {
    r".*\.gguf": "holds GGUF files. Convert the Hugging Face model that they came from.",
    r"(modular_)?model_index\.json|diffusion_pytorch_model.*": (
        "is a diffusion model, which does not convert. Language and vision-language models do."
    ),
    r"zero_to_fp32\.py|.*_(model|optim)_states\.pt": f"{_UNGATHERED} Run DeepSpeed's zero_to_fp32.py on it.",
    r".*\.distcp": f"{_UNGATHERED} Run `accelerate merge-weights` on it.",
    r"model_world_size_\d+_rank_\d+\.pt": f"{_UNGATHERED} Merge them with the trainer that saved them.",
}


class Shards(NamedTuple):
    tensors: dict[str, LazyTensor]
    shard_of: dict[str, str]
    is_mlx: bool


def has_weights(source: Source) -> bool:
    return any(map(_is_weight_file, source.files))


def refuse_other_formats(source: Source) -> None:
    """Name what a source holds in place of a config or weights, if its files tell."""
    for pattern, what in _OTHER_FORMATS.items():
        if any(re.fullmatch(pattern, name, re.IGNORECASE) for name in source.files):
            raise InputError(f"{source.id} {what}")


def read_shards(source: Source) -> Shards:
    names, listed = _choose_files(source)

    def read(name: str) -> tuple[dict[str, LazyTensor], dict[str, str]]:
        return (
            read_header(source, name) if name.endswith(".safetensors") else (read_pickled(source, name), {})
        )

    tensors: dict[str, LazyTensor] = {}
    shard_of: dict[str, str] = {}
    is_mlx = False
    # PyTorch's loader keeps its state in globals.
    waits_for_hub = source.revision and all(name.endswith(".safetensors") for name in names)
    with ThreadPoolExecutor(_HUB_REQUESTS) as pool:
        for shard, (held, metadata) in zip(
            names, (pool.map if waits_for_hub else map)(read, names), strict=True
        ):
            for name, tensor in held.items():
                if name in tensors and name not in listed:
                    raise InputError(f"{shard_of[name]} and {shard} both hold {name}. Download them again.")
                if name not in tensors or listed[name] == shard:
                    tensors[name], shard_of[name] = tensor, shard
            if len(tensors) > MAX_TENSORS:
                raise InputError(
                    f"{source.id} is past the limit of {MAX_TENSORS:,} tensors. Check its files."
                )
            is_mlx |= metadata.get("format") == "mlx"
    return Shards(tensors, shard_of, is_mlx)


def _is_weight_file(name: str) -> bool:
    return re.fullmatch(r"(?!\.|.*adapter)[^/]*\.safetensors|pytorch_model[^/]*\.bin", name) is not None


def _choose_files(source: Source) -> tuple[list[str], dict[str, str]]:
    """The weight files, and where the index says that each tensor is. A whole file wins over an index."""
    for whole in _WHOLE_FILES:
        if whole in source.files:
            return [whole], {}
        if (index := f"{whole}.index.json") in source.files:
            listed = read_index(source, index)
            shards = sorted(set(listed.values()))
            missing = [shard for shard in shards if shard not in source.files]
            if not missing:
                return shards, listed
            # Some converters copy their source's index beside weights that they split in another way.
            if missing == shards and (found := _unlisted_files(source)):
                return found, {}
            raise InputError(f"{index} lists {missing[0]}, which {source.id} does not hold. Download it.")
    if found := _unlisted_files(source):
        return found, {}
    refuse_other_formats(source)
    if has_weights(source):
        raise InputError(
            f"{source.id} has no model.safetensors.index.json, and its weight files are not one whole set. "
            "Download the index and every shard."
        )
    raise InputError(f"{source.id} has no model.safetensors or pytorch_model.bin. Download its weights.")


def read_index(source: Source, index: str) -> dict[str, str]:
    listed = read_json(source.path(index)).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())):
        raise InputError(f"{index} has no valid weight_map. Download it again.")
    for name in set(listed.values()):
        if name.startswith("/") or ".." in re.split(r"[/\\]", name):
            raise InputError(f"{index} lists {name}, which is outside the folder. Download it again.")
    return {tensor: name.removeprefix("./") for tensor, name in listed.items()}


def _unlisted_files(source: Source) -> list[str]:
    """The weight files where no index is needed to choose: a single file, or one numbered set."""
    names = [name for name in source.files if _is_weight_file(name) and not name.startswith("consolidated")]
    names = sorted([name for name in names if name.endswith(".safetensors")] or names)
    numbers = [re.search(r"-(\d{1,9})-of-(\d{1,9})\.", name) for name in names]
    if numbers == [None]:
        return names
    found = [number and (int(number[1]), int(number[2])) for number in numbers]
    return names if found == [(index + 1, len(names)) for index in range(len(names))] else []
