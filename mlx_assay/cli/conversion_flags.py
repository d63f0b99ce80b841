"""The flags that `convert` and `inspect` share. mlx_lm.convert's spellings work too."""

import re
import shlex
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from mlx_assay.errors import ContextNeeded, InputError

Result = TypeVar("Result")


def _choice(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


def _widths(_: click.Context, __: click.Parameter, typed: str | None) -> list[int]:
    if typed is None:
        return []
    if not re.fullmatch(r"\s*-?\d{1,4}(\s*,\s*\d{1,4})*[\s,]*", typed):
        raise click.BadParameter(f"{typed[:40]!r} is not a width such as 4, or a list such as 4,6,8.")
    return list(dict.fromkeys(map(int, re.findall(r"-?\d+", typed))))


context_option = click.option(
    "--context",
    metavar="N",
    help="The longest sequence to make it for: 4096, 32k or max. LongRoPE needs one.",
)

_FLAGS = [
    click.argument("sources", nargs=-1, metavar="SOURCE"),
    click.option("--hf-path", "--model", "named_source", hidden=True),
    click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub repo."),
    click.option("--dtype", type=_choice("bfloat16", "float16", "float32"), help="Default: the source's."),
    click.option(
        "--bits",
        "--q-bits",
        "bits",
        callback=_widths,
        metavar="N",
        help="2, 3, 4, 5, 6 or 8. 4,6,8 makes a set.",
    ),
    click.option("-q", "--quantize", is_flag=True, help="4 bits, unless another flag sets the size."),
    click.option("--group-size", "--q-group-size", "group_size", type=int, help="32, 64 (default) or 128."),
    click.option(
        "--mode", "--q-mode", "mode", type=_choice("affine", "mxfp4", "mxfp8", "nvfp4"), default="affine"
    ),
    click.option(
        "--method",
        type=_choice("rtn", "calibrated"),
        default="rtn",
        help="rtn (default) takes seconds; calibrated takes minutes and loses far less.",
    ),
    click.option(
        "--effort",
        type=_choice("low", "normal", "high"),
        help="Calibrate, for this long. low takes about as long as the check, and high loses least.",
    ),
    click.option("--calibration", metavar="FILE", help="Text or JSONL to calibrate on, in place of ours."),
    click.option(
        "--bpw", type=float, metavar="X", help="Choose the widths that lose least in X bits a weight."
    ),
    click.option("--max-size", metavar="SIZE", help="The same, within a size such as 2GB."),
    click.option("--fit", metavar="MEMORY", help="The same, for a Mac with this memory, such as 16GB."),
    click.option("--experts-only", is_flag=True, help="Quantize a mixture's experts and nothing else."),
    click.option(
        "--rule",
        "rules",
        multiple=True,
        metavar="GLOB=WIDTH",
        help="BITS, BITS/GROUP or float for the modules that match. The last match wins.",
    ),
    click.option(
        "--quant-predicate",
        "preset",
        type=_choice("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"),
        help="One of mlx-lm's mixed presets.",
    ),
    click.option("-d", "--dequantize", is_flag=True, help="Write floats from a quantized source."),
    context_option,
    click.option("--cap-context", is_flag=True, help="Keep LongRoPE's short context, where mlx-lm is exact."),
    click.option(
        "--adapter", metavar="DIR", help="Merge this LoRA adapter first. `none` leaves out the source's own."
    ),
    click.option("--model-type", metavar="T", help="Treat a renamed or custom architecture as this one."),
    click.option("--trust-remote-code", is_flag=True, help="Let the checkpoint's own Python code run."),
]


def conversion_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def sources_and_options(
    sources: tuple[str, ...], named_source: str | None, quantize: bool, bits: list[int], **options: Any
) -> tuple[list[str], list[dict[str, Any]]]:
    """The sources, and the options for each width."""
    given = [name for name in (*sources, named_source) if name]
    if not given or (sources and named_source):
        raise InputError("Give one source: a Hub id or a folder.")
    method_is_typed = (
        click.get_current_context().get_parameter_source("method") is not ParameterSource.DEFAULT
    )
    if options["effort"] and options["method"] == "rtn" and method_is_typed:
        raise InputError("--effort calibrates, and --method rtn does not. Give only one of them.")
    sized = any(options[key] is not None for key in ("bpw", "max_size", "fit", "preset"))
    usual = 4 if quantize and not sized and options["mode"] == "affine" else None
    widths: list[int | None] = [*bits] or [usual]
    return given, [options | {"bits": each} for each in widths]


def asking_for_context(make: Callable[[str | None], Result], context: str | None) -> Result:
    """Call `make`. If it needs a context, ask at a terminal. Elsewhere the error has both commands."""
    try:
        return make(context)
    except ContextNeeded as needed:
        short, long = needed.short, needed.long
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            typed = _typed_command(click.get_current_context())
            raise ContextNeeded(short, long, lambda tokens: f"{typed} --context {tokens}") from needed
        click.echo(needed, err=True)
    choices = click.Choice([str(short), str(long)])
    return make(click.prompt("Context", str(short), type=choices, err=True))


def _typed_command(context: click.Context) -> str:
    arguments, options = [], []
    for parameter in context.command.params:
        if context.get_parameter_source(parameter.name or "") is not ParameterSource.COMMANDLINE:
            continue
        given = context.params[parameter.name or ""]
        if isinstance(given, list):
            given = ",".join(map(str, given))
        for value in given if isinstance(given, tuple) else [given]:
            if isinstance(parameter, click.Option):
                options += [parameter.opts[0]] if parameter.is_flag else [parameter.opts[0], str(value)]
            else:
                arguments.append(str(value))
    names = context.command_path.removeprefix(context.find_root().command_path).split()
    return shlex.join(["mlx-assay", *names, *arguments, *options])
