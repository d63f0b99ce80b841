"""The processes that `mlx.launch` started for one command. A process that runs alone is rank 0 of 1."""

import faulthandler
import hashlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.source import sample_digest
from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError

_JOIN_SECONDS = 25
_JOIN_ADVICE = "Check the hosts and ports given to mlx.launch, and the other ranks' messages."
_SHOWN_CHARACTERS = 80


def exchanged(collective: Callable[[mx.array], mx.array], array: mx.array) -> mx.array:
    """A collective's result, evaluated in a graph of its own.

    Metal ends a command that waits about 5 s, so no GPU work may share a graph with a wait for other ranks.
    """
    mx.eval(array)
    result = collective(array)
    mx.eval(result)
    return result


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    links: tuple[int, ...] = ()
    """The descriptors of the ring's connections to this rank's neighbours."""

    @property
    def leads(self) -> bool:
        """Rank 0 does whatever must be done only once, such as printing the result."""
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order. It returns once all have called it."""
        if self.size == 1:
            return [value]
        text = json.dumps(value, default=str).encode()
        longest = max(exchanged(mx.distributed.all_gather, mx.array([len(text)])).tolist())
        texts = exchanged(mx.distributed.all_gather, mx.array(memoryview(text.ljust(longest))))
        return [json.loads(bytes(padded)) for padded in texts.reshape(self.size, longest).tolist()]

    def from_leader(self, value: Any) -> Any:
        """Rank 0's JSON value, on every rank."""
        return self.gather(value if self.leads else None)[0]

    def wait(self) -> None:
        self.gather(None)

    def agree(self, facts: dict[str, Any]) -> None:
        """Raise on every rank unless all pass the same facts. The keys appear in the error message."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"The ranks differ in {name}: rank 0 has {_shown(first.get(name))}, and rank {rank} "
                        f"has {_shown(theirs.get(name))}. Give every machine the same command and files."
                    )


ALONE = Ranks()


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


@contextmanager
def launched(task: str) -> Iterator[Ranks]:
    """The ranks of this launch, which enter and leave together. If one dies, this process exits."""
    if (ranks := this_rank()).size == 1:
        yield ranks
        return
    from mlx_assay.upstream.mlx.ring import ending_with_neighbours

    with ending_with_neighbours(ranks.rank, ranks.links):
        ranks.agree({"the task": task, "mlx-assay's version": __version__, "MLX's version": mx.__version__})
        yield ranks
        ranks.wait()


@cache
def this_rank() -> Ranks:
    """Join the launch, if this process is part of one."""
    if not {"MLX_RANK", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
        return ALONE
    # For a single host, mlx.launch writes an empty list of hosts, which the ring cannot read.
    if (hosts := os.environ.get("MLX_HOSTFILE")) and not read_text(Path(hosts)).strip():
        return ALONE
    from mlx_assay.upstream.mlx.ring import open_connections, sleep_while_waiting

    is_ring, before = "MLX_HOSTFILE" in os.environ, open_connections()
    with _join_deadline():
        try:
            # Unless strict, every rank that fails to join would carry on alone.
            group = mx.distributed.init(strict=True)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Cannot join the other ranks: {error} {_JOIN_ADVICE}") from error
    links = tuple(open_connections() - before) if is_ring else ()
    for link in links:
        sleep_while_waiting(link)
    return Ranks(group.rank(), group.size(), links)


@contextmanager
def _join_deadline() -> Iterator[None]:
    """MLX waits for ever and holds the interpreter's lock meanwhile, so no Python can end the wait.

    faulthandler's timer can, with status 1, and a shell that outlives us says why.
    """
    message = f"Failed: The other ranks did not join within {_JOIN_SECONDS} s. {_JOIN_ADVICE}"
    says_unless_told = ["/bin/sh", "-c", 'read -r joined || echo "$0" >&2', message]
    with (
        subprocess.Popen(says_unless_told, stdin=subprocess.PIPE) as shell,
        Path(os.devnull).open("w") as silent,
    ):
        faulthandler.dump_traceback_later(_JOIN_SECONDS, exit=True, file=silent)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            shell.communicate(b"\n")


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def config_hash(config: Config) -> str:
    return short_hash(json.dumps(config, sort_keys=True).encode())


def checkpoint_facts(checkpoint: Checkpoint) -> dict[str, str]:
    """A fine-tune has its base's config and shapes, so local weights are sampled as well."""
    source, config = checkpoint.source, checkpoint.config
    facts = {
        "the model's type": str(config.get("model_type")),
        "the dtype": " and ".join(sorted({tensor.dtype.name for tensor in checkpoint.tensors.values()})),
        "config.json": config_hash(config),
    }
    if source.revision:
        return facts | {"the weights": f"{source.id}@{source.revision}"}
    samples = (sample_digest(source.path(name)) for name in sorted(set(checkpoint.shard_of.values())))
    return facts | {"the weights": short_hash(b"".join(samples))}
