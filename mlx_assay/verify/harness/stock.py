"""Run the probes through the stock runtime, which opens the folder's files in a process of its own.

This only measures. The checks judge the figures.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue

import mlx.core as mx
import numpy as np

from mlx_assay.disk import is_metadata
from mlx_assay.errors import InputError
from mlx_assay.inputs import Inputs
from mlx_assay.log import progress
from mlx_assay.models.fixes import regrouped
from mlx_assay.models.registry import family_for
from mlx_assay.models.text.stock import build_stock_model
from mlx_assay.reference.cache import Arrays
from mlx_assay.runtimes.messages import DONE, Logits, Open, Opened, Sweep, WeightWanted
from mlx_assay.runtimes.process import CLOSING_SECONDS, RuntimeRaised, Worker, WorkerFailed, take_worker
from mlx_assay.tasks.images import QUESTION
from mlx_assay.tasks.probes import Probe
from mlx_assay.tasks.text import plain_texts
from mlx_assay.upstream.mlx_vlm.definitions import is_installed
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.probes import ProbeOptions, ProbeSet, ReferenceResults
from mlx_assay.verify.harness.scores import Decode, Scores, score
from mlx_assay.verify.report.schema import is_model_file

_TO_FLOAT32 = (("bfloat16", "float16"), "float32")
_SAMPLE_CHARACTERS = 300


def sample_text() -> str:
    return "".join(text[:_SAMPLE_CHARACTERS] for text in plain_texts().values())


@dataclass
class StockRun:
    """`start` and `finish` are apart so that the runtime works while the other checks do."""

    runtime: str
    pair: ModelPair
    probes: ProbeSet
    options: ProbeOptions
    decode: Decode

    problem: RuntimeRaised | WorkerFailed | None = None
    opened: Opened | None = None
    """None if the runtime could not open the folder."""
    scores: dict[Probe, Scores] = field(default_factory=dict)
    """For the windows and the image, in the folder's dtype."""
    narrow: np.ndarray | None = None
    """The first probe's logits in the folder's dtype."""
    wide: dict[Probe, np.ndarray] = field(default_factory=dict)
    """Logits in float32, for `compared` and for `own_image`."""
    own_image: Probe | None = None
    """The image as the runtime's processor prepares it, if its tokens are the source's."""
    _worker: Worker | None = None
    _request: Open | None = None
    _is_closed: bool = False
    _folder: Path = Path()
    _view: tempfile.TemporaryDirectory[str] | None = None
    _running: Future[None] | None = None
    _answered: Queue[tuple[Probe, Arrays, str] | None] = field(default_factory=Queue)

    @property
    def compared(self) -> list[Probe]:
        """The probes on which the runtime must equal the model that the `function` check ran.

        Where that model is the runtime's own definition, only the loading is left to check.
        """
        is_stock = family_for(self.pair.folder.config).build is build_stock_model
        return self.probes.brief if is_stock else self.probes.exact

    @property
    def image(self) -> Probe | None:
        return next((probe for probe in self.probes.exact if probe.kind == "image"), None)

    def inputs_of(self, probe: Probe) -> Inputs:
        """In the form that the runtime's model takes."""
        if probe is self.own_image or self.runtime != "mlx-vlm":
            return probe.inputs
        return regrouped(self.pair.folder.config, probe.inputs)

    def _opening(self) -> Open:
        if self.runtime == "mlx-vlm" and not is_installed():
            raise InputError("mlx-vlm runs this folder. Run `pip install '.[vision]'` in mlx-assay's folder.")
        picture, source = None, self.pair.folder.source
        if self.image:
            from mlx_assay.models.vision.images import default_picture, open_image

            picture = open_image(self.options.image) if self.options.image else default_picture()
        # This downloads a Hub repo's files, and any shard that its index leaves out.
        paths = {name: source.path(name) for name in source.files if is_model_file(name)}
        text = sample_text() if self.pair.source.checkpoint.has_tokenizer else None
        device = mx.default_device().type.name
        return Open(self._as_downloaded(paths), device, text, picture, QUESTION)

    def _as_downloaded(self, paths: dict[str, Path]) -> Path:
        """The folder without macOS's `._` files. No download has them, and transformers reads them."""
        folder = paths["config.json"].parent
        if any(is_metadata(path.name) for path in folder.glob("*/*.jinja")):
            self._view = tempfile.TemporaryDirectory(prefix="mlx-assay-")
            folder = Path(self._view.name, folder.name)
            for name, path in paths.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(path)
        self._folder = folder
        return folder

    def start(self, spool: Arrays, after: "StockRun | None" = None) -> None:
        """The windows' logits wait in `spool`, so the runtime never waits for the reference.

        It begins once `after` is done, and takes over that run's process.
        """
        self._request, pool = self._opening(), ThreadPoolExecutor(1)
        self._running = pool.submit(self._run_after, after, spool)
        self._running.add_done_callback(lambda _: self._answered.put(None))
        pool.shutdown(wait=False)

    def _run_after(self, after: "StockRun | None", spool: Arrays) -> None:
        if after and after._running:
            wait([after._running])
        if not self._is_closed:
            with self._folder_open() as worker:
                self._run(worker, spool)

    @contextmanager
    def _folder_open(self) -> Iterator[Worker]:
        worker = self._worker = take_worker(self.runtime, self.options.trust_remote_code)
        try:
            worker.send(self._request)
            self.opened = worker.receive()
            yield worker
        finally:
            self._worker = None
            worker.give_back()

    def _run(self, worker: Worker, spool: Arrays) -> None:
        opened = self.opened
        assert opened
        if (image := self.image) and opened.image_inputs and _same_tokens(image.inputs, opened.image_inputs):
            self.own_image = Probe("image", opened.image_inputs, image.keep)
        narrow = [self.probes.first, *self._scored()]
        wide = [*self.compared, *([self.own_image] if self.own_image else [])]
        worker.send([self._sweep(narrow), self._sweep(wide)._replace(cast=_TO_FLOAT32)])
        for sweep, prompt, logits in self._answers(worker):
            if sweep:
                self.wide[wide[prompt]] = logits
            elif prompt == 0:
                self.narrow = logits
            else:
                spool[str(prompt)] = logits
                self._answered.put((narrow[prompt], spool, str(prompt)))

    def finish(self, reference: ReferenceResults) -> None:
        assert self._running
        with self._noting_problem(), progress(f"Running {self.runtime}", len(self._scored())) as advance:
            for probe, spool, name in iter(self._answered.get, None):
                self._score(probe, spool[name], reference, self.scores)
                advance(1)
            self._running.result()

    def trial(self, old: str, new: str, reference: ReferenceResults, *, from_source: bool) -> list[Scores]:
        """The scores that the folder would get with the dtype `new` in place of `old`."""
        probes, scores = self._scored(), dict[Probe, Scores]()
        with self._folder_open() as worker, progress(f"Trying {new}", len(probes)) as advance:
            worker.send([self._sweep(probes)._replace(cast=((old,), new), asks_for_weights=from_source)])
            for _, prompt, logits in self._answers(worker):
                self._score(probes[prompt], logits, reference, scores)
                advance(1)
        return list(scores.values())

    def close(self) -> None:
        self._is_closed = True
        while self._running and wait([self._running], CLOSING_SECONDS).not_done:
            if (worker := self._worker) is None:
                break
            worker.process.kill()
        if self._view:
            self._view.cleanup()

    def _scored(self) -> list[Probe]:
        return [*self.probes.windows, *([self.own_image or self.image] if self.image else [])]

    def _sweep(self, probes: list[Probe]) -> Sweep:
        return Sweep([(self.inputs_of(probe), probe.keep) for probe in probes])

    def _score(
        self, probe: Probe, logits: np.ndarray, reference: ReferenceResults, scores: dict[Probe, Scores]
    ) -> None:
        probe = self.image if self.image and probe is self.own_image else probe
        wanted = reference.outputs[probe]["logits"]
        if logits.shape != wanted.shape:
            raise RuntimeRaised(f"its logits have the shape {logits.shape}, and the source's {wanted.shape}")
        scores[probe] = score(probe, wanted, logits, self.decode)

    def _answers(self, worker: Worker) -> Iterator[Logits]:
        while (message := worker.receive()) != DONE:
            if isinstance(message, WeightWanted):
                original = self.pair.original(message.name)
                worker.send(original and original.floats())
            else:
                yield message._replace(values=message.values.astype(np.float32, copy=False))

    @contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeRaised, WorkerFailed) as error:
            # A report holds no local path.
            folder = self._folder
            self.problem, self.scores = type(error)(str(error).replace(str(folder), folder.name)), {}


def _same_tokens(ours: Inputs, theirs: Inputs) -> bool:
    """Any negative id stands for an image's token."""
    return np.array_equal(*(np.maximum(inputs["input_ids"], -1) for inputs in (ours, theirs)))
