"""Watch the sockets of MLX's ring backend, and end this rank when a neighbour has ended.

MLX raises an error for a lost peer only in the operation that finds it. A graph with a second operation on
that connection waits for ever, and a rank that is busy elsewhere notices nothing. MLX does not expose its
sockets, so they are found among the process's descriptors: they are the connections that joining opened.
"""

import os
import socket
import stat
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from mlx_assay.log import notice

_POLL_SECONDS = 0.2
# A neighbour that has finished, or has refused what this rank is about to refuse, leaves a moment earlier.
_GRACE_SECONDS = 3
# A machine that loses power closes nothing. Three unanswered probes, 5 s apart, stand in for it.
_PROBE_SECONDS, _PROBES = 5, 3


if sys.platform == "darwin":
    _IDLE_OPTION, _STATE_OPTION, _ESTABLISHED = socket.TCP_KEEPALIVE, socket.TCP_CONNECTION_INFO, 4
else:
    _IDLE_OPTION, _STATE_OPTION, _ESTABLISHED = socket.TCP_KEEPIDLE, socket.TCP_INFO, 1


def open_connections() -> set[int]:
    """Those that are live: MLX leaves a dead socket open for each failed try to connect."""
    found = set()
    for entry in Path("/dev/fd").iterdir():
        # The listing's own descriptor is closed by now, and other kinds of socket have no TCP state.
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor := int(entry.name)).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as link:
                    if not _is_closed(link):
                        found.add(descriptor)
    return found


@contextmanager
def ending_with_neighbours(rank: int, descriptors: Sequence[int]) -> Iterator[None]:
    """Exit with status 1 if one of these connections closes. Nothing is read from them or sent."""
    finished = threading.Event()

    def watch() -> None:
        with ExitStack() as stack:
            links = [stack.enter_context(_probed(descriptor)) for descriptor in descriptors]
            while not finished.wait(_POLL_SECONDS):
                if any(map(_is_closed, links)) and not finished.wait(_GRACE_SECONDS):
                    _leave(rank)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith(("[ring]", "[jaccl]")):
            _leave(rank)
        raise
    finally:
        finished.set()


def _probed(descriptor: int) -> socket.socket:
    link = socket.socket(fileno=os.dup(descriptor))
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, _IDLE_OPTION, _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    return link


def sleep_while_waiting(descriptor: int) -> None:
    """MLX polls its sockets. On one machine, that takes the cores from the rank being awaited."""
    with socket.socket(fileno=os.dup(descriptor)) as link:
        if sys.platform == "linux" and link.getsockname()[0] == link.getpeername()[0]:
            # After a millisecond the call returns as a poll would, so MLX's loop runs as before.
            for timeout in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                link.setsockopt(socket.SOL_SOCKET, timeout, struct.pack("ll", 0, 1000))
            os.set_blocking(descriptor, True)


def _is_closed(link: socket.socket) -> bool:
    """By TCP's own state, since a peek would see the neighbour's last message and not the end behind it."""
    return link.getsockopt(socket.IPPROTO_TCP, _STATE_OPTION, 1)[0] != _ESTABLISHED


def _leave(rank: int) -> NoReturn:
    """An ordinary exit would wait for MLX's threads, and for downloads."""
    try:
        notice(
            f"Failed: Rank {rank} lost another rank, which has ended or cannot be reached. "
            "See that rank's message, and run the same command again."
        )
    finally:
        os._exit(1)
