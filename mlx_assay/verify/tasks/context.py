"""What the checks of a task share. The weights and the function are checked as for any other model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from mlx_assay.devices.mlx_gpu import uses_gpu
from mlx_assay.devices.torch_gpu import half_the_threads
from mlx_assay.errors import InputError
from mlx_assay.log import progress
from mlx_assay.runtimes.messages import DONE
from mlx_assay.runtimes.process import CLOSING_SECONDS, RuntimeRaised, Worker, WorkerFailed, take_worker
from mlx_assay.runtimes.snippets import snippet
from mlx_assay.tasks.probes import Probe
from mlx_assay.tasks.task import Task, task_named
from mlx_assay.verify.context import SMALL_WEIGHTS, Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.measurements import Measurements
from mlx_assay.verify.harness.scores import Scores, summarize
from mlx_assay.verify.harness.streamed import Outputs, Read
from mlx_assay.verify.harness.tolerance import Gap, gap
from mlx_assay.verify.report.schema import Loss, is_model_file
from mlx_assay.verify.weights.audit import Match


class TaskRun(NamedTuple):
    """What the stock runtime made of the folder."""

    scores: list[Scores]
    """In the folder's dtype, against the float32 source."""
    figures: dict[str, float]
    wide: dict[Probe, Outputs]
    """In float32."""
    findings: tuple[Finding, ...] = ()


class TaskContext(Context, ABC):
    _worker: Worker | None = None
    _answers: Future[list[Any]] | None = None

    @abstractmethod
    def step_findings(self) -> Iterator[Finding]:
        """Whether the files that say what is done around the network are the source's."""

    @abstractmethod
    def request(self, snippet: str) -> Any:
        """The message that has the stock runtime run the probes."""

    @abstractmethod
    def run_reference(self) -> None:
        """Fill the cache with the source's results."""

    @abstractmethod
    def scored(self, answers: list[Any]) -> TaskRun:
        """The stock runtime's answers, against the source's."""

    @abstractmethod
    def trial(self, read: Read) -> list[Scores]:
        """The scores of our own model in float32, with the weights that `read` gives."""

    @property
    def task(self) -> Task:
        return task_named(self.pair.source.family.task)

    @property
    def max_kl(self) -> float:
        if self.settings.has_own_limit:
            return self.settings.max_kl
        return self.task.limit if self.is_quantized else self.task.float_limit

    @property
    def has_started(self) -> bool:
        return self._answers is not None

    @property
    def has_figures(self) -> bool:
        """A task's checks stop at a lost file, before any model has run."""
        return self.has_started and self.runs

    def start_if_small(self, after: Context | None = None) -> None:
        """In a set, each folder's runtime starts with its own checks."""

    def close(self) -> None:
        while self._answers and wait([self._answers], CLOSING_SECONDS).not_done and self._worker:
            self._worker.process.kill()
        for name in ("run", "stock_run"):
            vars(self).pop(name, None)
        self._answers = None

    def _started(self) -> Future[list[Any]]:
        """Set the stock runtime to work, and run the reference. A large model's runtime waits for that."""
        if self._answers is None:
            if self.pair.weight_count > SMALL_WEIGHTS:
                self.run_reference()
            self._answers = self._ask()
            with nullcontext() if uses_gpu() else half_the_threads():
                self.run_reference()
        return self._answers

    def _ask(self) -> Future[list[Any]]:
        folder, runtime = self.pair.folder, str(self.task.runtime)
        # This downloads a Hub repo's files.
        paths = {name: folder.source.path(name) for name in folder.source.files if is_model_file(name)}
        place = paths["config.json"].parent
        request = self.request(snippet(folder, str(place), with_example=False))
        worker = self._worker = take_worker(runtime, self.options.trust_remote_code)

        def answers() -> list[Any]:
            try:
                worker.send(request)
                received = []
                while not (isinstance(message := worker.receive(), str) and message == DONE):
                    received.append(message)
                return received
            except (RuntimeRaised, WorkerFailed) as error:
                # A report holds no local path.
                raise type(error)(str(error).replace(str(place), place.name)) from error
            finally:
                self._worker = None
                worker.give_back()

        pool = ThreadPoolExecutor(1)
        future = pool.submit(answers)
        pool.shutdown(wait=False)
        return future

    @cached_property
    def run(self) -> Measurements | DefinitionError:
        self._started()
        is_exact = self.worst_match == Match.EXACT
        measured = Measurements(
            self.pair, self.probes, self.reference, self.decode, is_exact, self.probes.exact, self.twins
        )
        try:
            measured.run(self.read)
        except DefinitionError as error:
            return error
        return measured

    @cached_property
    def stock_run(self) -> TaskRun | RuntimeRaised | WorkerFailed:
        answers = self._started()
        try:
            with progress(f"Running {self.task.runtime}", 1):
                return self.scored(answers.result())
        except (RuntimeRaised, WorkerFailed) as error:
            return error

    @cached_property
    def stock_gaps(self) -> dict[Probe, Gap]:
        if not isinstance(stock := self.stock_run, TaskRun):
            return {}
        return {
            probe: gap(probe, wide, self.measurements.outputs[probe]) for probe, wide in stock.wide.items()
        }

    @cached_property
    def as_run(self) -> Loss | None:
        return self.summary(self.stock_run.scores) if isinstance(self.stock_run, TaskRun) else None

    @cached_property
    def loss(self) -> Loss | None:
        return None if self.measurements.is_exact else self.as_run

    def summary(self, scores: list[Scores]) -> Loss | None:
        loss = summarize(scores, self.max_kl)
        return (
            loss if not loss or self.task.items == "tokens" else loss.model_copy(update={"by_position": []})
        )

    def stock_loss(self) -> float | None:
        if not isinstance(self.stock_run, TaskRun):
            return None
        return self.as_run.kl if self.as_run else math.inf

    def refuse_flags(self, *also: tuple[object, str]) -> None:
        """Each is a flag's value, and the reason why this task has no use for it."""
        self.task.require_extra()
        if not self.pair.source.checkpoint.has_tokenizer:
            raise InputError(f"The source is {self.task.kind} with no tokenizer. Copy in its own.")
        unused = (
            (self.options.image, "takes no images. Leave out --image"),
            (self.settings.kv_bits, "has no KV cache to quantize. Leave out --kv-bits"),
            (self.settings.behaviour, "holds no conversation. Leave out --behaviour"),
            *also,
        )
        for value, reason in unused:
            if value:
                raise InputError(f"This is {self.task.kind}, which {reason}.")
