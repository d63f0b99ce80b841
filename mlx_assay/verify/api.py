"""Verify one folder, and write its report."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.locate import open_source
from mlx_assay.devices.confirm import confirmed_on_cpu
from mlx_assay.devices.mlx_checks import USUAL_PACKING, model_checks
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.disk import user_path, write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.macos import awake
from mlx_assay.models.parts.ranges import PART_FILE
from mlx_assay.quantize.kv.setting import check_width
from mlx_assay.reference.cache import FROM_GPU, reference_cache
from mlx_assay.runtimes.process import start_early
from mlx_assay.tasks.task import stock_runtime
from mlx_assay.verify.assembly import assemble_report
from mlx_assay.verify.checks.table import Check, run_checks
from mlx_assay.verify.context import Context
from mlx_assay.verify.harness.measurements import Twins
from mlx_assay.verify.harness.pair import ModelPair, named_source, open_pair
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.identity import source_stamp
from mlx_assay.verify.report.schema import (
    DEFAULT_MAX_KL,
    PAGE,
    REPORT,
    Report,
    VerifySettings,
    given_file,
    read_report,
)
from mlx_assay.verify.tasks.checks import checks_for, open_context
from mlx_assay.verify.verdict import verdict

_WITHOUT_ARITHMETIC = ("structure", "tokenizer", "settings", "config", "steps")


class CheckCouldNotRun(InputError):
    """A check ended in an error, so the folder has neither passed nor failed."""


@awake()
def verify(
    folder: str | Path,
    *,
    source: str | Path | None = None,
    revision: str | None = None,
    text: str | Path | None = None,
    image: str | Path | None = None,
    max_kl: float | None = None,
    kv_bits: int | None = None,
    long: bool = False,
    behaviour: bool = False,
    audio: str | Path | None = None,
    output: str | Path | None = None,
    stream: bool = False,
    trust_remote_code: bool = False,
) -> Report:
    """Compare an MLX folder or Hub repo with its PyTorch source, and write `parity.json` and `parity.html`.

    The arguments are the command's flags. A failed check raises nothing: see `Report.passed`.
    A check that could not run raises `CheckCouldNotRun`, and writes no report.
    """
    settings = checked_settings(max_kl, kv_bits, text, image, long, behaviour, audio)
    options = ProbeOptions(
        as_path(text), as_path(image), long, stream, trust_remote_code, audio=as_path(audio)
    )
    checkpoint = open_folder(folder)
    destination = destination_for(checkpoint, output)
    with paired(checkpoint, source, revision, stream=stream) as pair, reference_cache() as cache:
        return verify_into(destination, open_context(pair, cache, options, settings))


@contextmanager
def verifying_in_turn(trust_remote_code: bool) -> Iterator[Callable[..., Callable[[], Report]]]:
    """Yield a function that queues a folder, with `checked_settings`' arguments, and returns its `verify`.

    The stock runtime goes on to the next folder while the other checks still work on an earlier one.
    """
    queued: list[Context] = []
    twins: Twins = {}

    def queue(folder: Path, **gates: Any) -> Callable[[], Report]:
        given = (as_path(gates.get("text")), as_path(gates.get("image")), gates.get("long", False))
        options = ProbeOptions(*given, trust_remote_code=trust_remote_code, audio=as_path(gates.get("audio")))
        pair = stack.enter_context(paired(open_folder(folder), None, None))
        settings = checked_settings(**gates)
        context = stack.enter_context(closing(open_context(pair, cache, options, settings, twins)))
        choose_device(lambda: model_checks([None, USUAL_PACKING], "bfloat16"))
        with _quiet_transformers():
            context.start_if_small(queued[-1] if queued else None)
        queued.append(context)
        return partial(verify_into, folder, context)

    with reference_cache() as cache, ExitStack() as stack:
        yield queue


def measure_loss(
    folder: Path,
    *,
    text: str | Path | None,
    image: str | Path | None,
    trust_remote_code: bool,
    audio: str | Path | None = None,
) -> float | None:
    """The figure that `max_kl` gates, with no other check. None if the stock runtime cannot run it."""
    options = ProbeOptions(
        as_path(text), as_path(image), trust_remote_code=trust_remote_code, audio=as_path(audio)
    )
    with paired(open_folder(folder), None, None) as pair, reference_cache() as cache, _quiet_transformers():
        choose_device(lambda: model_checks([None, USUAL_PACKING], "bfloat16"))
        with closing(open_context(pair, cache, options, VerifySettings())) as context:
            return context.stock_loss()


def verify_into(destination: Path, context: Context, checks: Sequence[Check] | None = None) -> Report:
    """Run the checks, and replace the report in `destination`."""
    try:
        report = examine(context, checks)
    except CheckCouldNotRun:
        # An earlier report of these very files still holds, and `publish` needs its limits.
        if not _is_about(destination, context.files):
            for name in (REPORT, PAGE):
                (destination / name).unlink(missing_ok=True)
        raise
    write_report(report, destination)
    return report


def _is_about(destination: Path, files: dict[str, str]) -> bool:
    with suppress(InputError):
        return (report := read_report(destination)) is not None and report.files == files
    return False


def examine(context: Context, checks: Sequence[Check] | None = None) -> Report:
    """Run the checks, and return the report without writing it."""
    if context.settings.kv_bits is not None and not context.pair.predicts_tokens:
        raise InputError("This model has no KV cache. Leave out --kv-bits.")
    if context.settings.behaviour and not (
        context.pair.predicts_tokens and context.pair.source.checkpoint.has_tokenizer
    ):
        raise InputError("This model has no tokenizer, or writes no text. Leave out --behaviour.")
    if context.settings.behaviour and context.options.stream:
        raise InputError("--behaviour reads the source for each token. Leave out --stream.")
    if (runtime := stock_runtime(context.pair.source.family)) and not context.has_started:
        start_early(runtime, context.options.trust_remote_code)
    choose_device(lambda: model_checks([None, USUAL_PACKING], "bfloat16"))
    # The second is for the CPU, and holds nothing that a GPU computed.
    contexts = [context, open_context(context.pair, context.cache, context.options, context.settings)]
    report, _ = confirmed_on_cpu(
        lambda: _examine(contexts.pop(0), checks), itemgetter(1), lambda: context.cache.disown(FROM_GPU)
    )
    return report


def _examine(context: Context, checks: Sequence[Check] | None) -> tuple[Report, list[tuple[str, str]]]:
    """The report, and those of its failures that a device's arithmetic could have caused."""
    stamp = source_stamp(context.pair.source.checkpoint.source.id)
    with closing(context), ThreadPoolExecutor(1) as pool, _quiet_transformers():
        hashing = pool.submit(lambda: context.files)
        findings = run_checks(context, checks or checks_for(context))
        hashing.result()
        result = verdict(findings)
        if result.status == "error":
            raise CheckCouldNotRun(result.text)
        computed = (finding for finding in findings if finding.check not in _WITHOUT_ARITHMETIC)
        failures = [(finding.check, finding.place) for finding in computed if finding.status == "failed"]
        return assemble_report(context, findings, result, stamp), failures


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """transformers warns about some sound configs, such as Phi-3.5-MoE's, each time that it reads one."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def checked_settings(
    max_kl: float | None = None,
    kv_bits: int | None = None,
    text: str | Path | None = None,
    image: str | Path | None = None,
    long: bool = False,
    behaviour: bool = False,
    audio: str | Path | None = None,
) -> VerifySettings:
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl cannot be {max_kl}. Give nats a token, such as 0.1.")
    if kv_bits is not None:
        check_width(kv_bits)
    limit = DEFAULT_MAX_KL if max_kl is None else max_kl
    return VerifySettings(
        max_kl=limit,
        max_kl_given=max_kl is not None,
        kv_bits=kv_bits,
        text=given_file(text),
        image=given_file(image),
        long=long,
        behaviour=behaviour,
        audio=given_file(audio),
    )


def as_path(path: str | Path | None) -> Path | None:
    return None if path is None else user_path(path)


def open_folder(folder: str | Path) -> Checkpoint:
    checkpoint = open_checkpoint(folder)
    if PART_FILE in checkpoint.source.files:
        raise InputError(f"{folder} is one part. Give the folder that holds all the parts.")
    if checkpoint.decoded_from or not all(
        name.endswith(".safetensors") for name in checkpoint.shard_of.values()
    ):
        raise InputError(f"{folder} is not an MLX folder. Convert it first.")
    return checkpoint


@contextmanager
def paired(
    folder: Checkpoint, source: str | Path | None, revision: str | None, *, stream: bool = False
) -> Iterator[ModelPair]:
    from mlx_assay.checkpoint.locate import streamed_source

    named = named_source(folder, source, revision)
    with streamed_source(*named) if stream else nullcontext(open_source(*named)) as files:
        yield open_pair(folder, files)


def write_report(report: Report, destination: Path) -> None:
    from mlx_assay.verify.report.page import render

    write_whole(destination / PAGE, render(report))
    write_whole(destination / REPORT, report.model_dump_json(indent=1) + "\n")
    notice(f"The report is in {destination / PAGE}")


def destination_for(folder: Checkpoint, output: str | Path | None) -> Path:
    if output is None and folder.source.revision is not None:
        raise InputError(f"{folder.source.id} is on the Hub, so its report needs a place. Add -o DIR.")
    destination = user_path(folder.source.id if output is None else output)
    check_writable(destination)
    return destination


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, where a folder is needed. Give -o another place.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{folder} is read-only. Give the report another place with -o.")
