"""Sizes in bytes, as people type and read them."""

import re

from mlx_assay.errors import InputError


def format_bytes(count: float) -> str:
    """Decimal units, as the Hub and macOS show sizes."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if size >= 1e9 else 1}f} {unit}"
    return f"{count:.0f} bytes"


def parse_size(size: int | str) -> int:
    """`2GB`, `2 gb` and `2G` are 2·10⁹ bytes, as on the Hub; `2GiB` is 2³¹.

    `pydantic.ByteSize` is not used, because it reads `1,5GB` as one byte.
    """
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        if count := round(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")):
            return count
    raise InputError(f"{size!r} is not a size. Write it as 2GB, 1.5 GB or 750MB.")
