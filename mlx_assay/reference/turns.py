"""Keep one part of a model in memory, and let many forward passes share each load."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class Turns:
    """A model's own forward code calls `need(part)` before it uses a part's weights.

    Under `run`, a pass that needs another part waits until the others have finished with the present one.
    Passes are coroutines, so this asks nothing of an architecture.
    """

    def __init__(
        self, order: Sequence[str], load: Callable[[str], None], free: Callable[[str], None]
    ) -> None:
        self._rank = {part: index for index, part in enumerate(order)}
        self._load, self._free = load, free
        self._resident: str | None = None
        self._scheduler: greenlet | None = None

    def need(self, part: str) -> None:
        if part == self._resident:
            return
        if self._scheduler is not None and getcurrent() is not self._scheduler:
            self._scheduler.switch(part)
            return
        self.release()
        self._load(part)
        self._resident = part

    def release(self) -> None:
        if self._resident is not None:
            self._free(self._resident)
            self._resident = None

    def run(
        self, passes: Sequence[Callable[[], T]], advance: Callable[[float], None] | None = None
    ) -> list[T]:
        """The result of each pass. `advance` gets the share of the parts that each load stands for."""
        self._scheduler = getcurrent()
        runners = [greenlet(forward) for forward in passes]
        try:
            # What each runner last handed over: the part that it waits for or, once dead, its result.
            handed: list[Any] = [runner.switch() for runner in runners]
            while waiting := [index for index, runner in enumerate(runners) if not runner.dead]:
                part = min((handed[index] for index in waiting), key=self._rank.__getitem__)
                self.need(part)
                for index in waiting:
                    if handed[index] == part:
                        handed[index] = runners[index].switch()
                if advance:
                    advance(1 / len(self._rank))
            return handed
        finally:
            for runner in runners:
                if runner:
                    runner.throw()
            self._scheduler = None
            self.release()
