"""Where a tensor's bytes lie in a PyTorch zip file.

`torch.load(map_location="meta")` reads no tensor data, and notes each storage's file offset in the private
attribute `_checkpoint_offset`. No public call gives that offset. Without it, a `.bin` shard would have to be
downloaded and loaded before a conversion could be planned.
"""

from typing import Any


def checkpoint_offset(storage: Any) -> int | None:
    """The byte offset of a storage in its file, or None if it was not loaded from one."""
    return getattr(storage, "_checkpoint_offset", None)
