"""The least that any converter does: read the source, and write as many bytes as the output has.

python benchmarks/speed/floor.py SOURCE OUTPUT_FILE BYTES
"""

import sys
from pathlib import Path


def main(source: Path, output: Path, remaining: int) -> None:
    block = memoryview(bytearray(1 << 20))
    for shard in sorted(source.glob("model*.safetensors")):
        with shard.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
    with output.open("wb", buffering=0) as file:
        while remaining:
            remaining -= file.write(block[:remaining])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
