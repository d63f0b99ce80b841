"""Which source a report was made against, and whether that source can prove anything."""

from pathlib import Path

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.formats.shards import read_shards
from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.convert.record import RECORD

_CHUNK_ELEMENTS = 1 << 22


def source_stamp(source: str) -> str | None:
    """A hash of a local source's place and of its files' sizes and times. A Hub source has its commit."""
    if not Path(source).is_absolute():
        return None
    files = FolderSource(Path(source))
    return json_sha256([files.id, *((name, files.version(name)) for name in files.files if name[0] != ".")])


def is_copy(source: Checkpoint, folder: Checkpoint) -> bool:
    """Whether an MLX source was converted from the folder, or stores its very tensors, in any files."""
    if not source.is_mlx:
        return False
    # If each names the other, an earlier folder stood in this place.
    made_from, own_source = (each.json(RECORD).get("source") for each in (source, folder))
    if made_from == folder.source.id and own_source != source.source.id:
        return True
    # Those of `source` are decoded already, and may have an adapter merged in.
    theirs, ours = read_shards(source.source).tensors, folder.tensors
    pairs = [(theirs[name], tensor) for name, tensor in ours.items() if name in theirs]
    is_alike = len(pairs) == len(ours) and all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    return is_alike and all(_same_bytes(*pair) for pair in pairs)


def _same_bytes(one: LazyTensor, other: LazyTensor) -> bool:
    spans = ((start, min(start + _CHUNK_ELEMENTS, one.size)) for start in range(0, one.size, _CHUNK_ELEMENTS))
    return all(one.read_flat(*span).tobytes() == other.read_flat(*span).tobytes() for span in spans)
