"""Compare the weight files that each stock runtime loads with those that our reader chose.

mlx-lm loads every `model*.safetensors`, and takes no notice of the index. mlx-vlm loads the files of the
index, or with no usable index every `*.safetensors`. Where two files hold a tensor, the later one wins.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.safetensors import read_header
from mlx_assay.checkpoint.formats.sentence import is_dense_file
from mlx_assay.checkpoint.formats.shards import read_index
from mlx_assay.checkpoint.reader import INDEX
from mlx_assay.checkpoint.source import is_draft_file
from mlx_assay.errors import InputError
from mlx_assay.verify.finding import Finding, failed, module_of
from mlx_assay.verify.weights.recorded import tensor_hash


def check_files(folder: Checkpoint, runtime: str | None, *, is_ours: bool) -> Iterator[Finding]:
    # mlx-vlm loads a Dense module from its own folder, and the `steps` check holds that to the source's.
    source, dense = folder.source, set(filter(is_dense_file, folder.source.files))
    read = sorted(set(folder.shard_of.values()) - dense)
    present = sorted(
        name
        for name in source.files
        if name.endswith(".safetensors")
        and not is_draft_file(name)
        and name not in dense
        and not name.rpartition("/")[2].startswith(".")
    )
    listed: dict[str, str] = {}
    try:
        listed = read_index(source, INDEX) if INDEX in source.files else {}
    except InputError as error:
        yield failed(INDEX, "index", str(error))
    loaded = _loaded_by(runtime, present, listed) if runtime else read
    for name in present:
        if name in read and name not in loaded:
            way_out = "Name it model….safetensors" if runtime == "mlx-lm" else f"List it in {INDEX}"
            yield failed(name, "missing", f"{runtime} does not find {name}. {way_out}.")
        elif name not in read and (name in loaded or fnmatchcase(name, "model*.safetensors")):
            loader = runtime if name in loaded else "mlx-lm"
            yield failed(
                name, "surplus", f"{name} is no part of the model, and yet {loader} loads it. Delete it."
            )
        elif name not in read:
            cause = f"{name} is no part of the model, and is not checked. Some runtimes load every such file."
            yield Finding("warning", name, cause, "surplus")
    held = {name: read_header(source, name)[0] for name in read}
    for name, tensors in held.items():
        for key, tensor in tensors.items():
            own = folder.tensors[key]
            if name != folder.shard_of[key] and (tensor != own or tensor_hash(tensor) != tensor_hash(own)):
                cause = f"{folder.shard_of[key]} and {name} hold different copies of {key}."
                yield failed(module_of(key), "duplicate", f"{cause} Either may be loaded. Delete one.")
                return
    if listed and (
        mismatch := _index_mismatch(listed, {name: set(tensors) for name, tensors in held.items()})
    ):
        # Other converters copy their source's index, which does no harm on one machine.
        cause = f"{INDEX} {mismatch}. A runtime that loads only some layers relies on it."
        yield Finding(
            "failed" if is_ours and source.files.keys() & listed.values() else "warning",
            INDEX,
            cause,
            "index",
        )


def _loaded_by(runtime: str, present: list[str], listed: dict[str, str]) -> list[str]:
    top = [name for name in present if "/" not in name]
    if runtime == "mlx-lm":
        return [name for name in top if fnmatchcase(name, "model*.safetensors")]
    indexed = sorted(set(present) & set(listed.values()))
    return indexed or [name for name in top if not name.endswith("consolidated.safetensors")]


def _index_mismatch(listed: dict[str, str], held: dict[str, set[str]]) -> str | None:
    for key, name in listed.items():
        if key not in held.get(name, ()):
            return f"puts {key} in {name}, where it is not"
    unlisted = set().union(*held.values()) - listed.keys()
    return f"does not list {min(unlisted)}" if unlisted else None
