from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mlx_assay.cli.output import json_option, print_json, print_table, print_text
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.units import format_bytes

_PATH = click.Path(path_type=Path)
_LAYOUTS = click.Choice(("mlx-lm", "mlx-lm-0.31", "swift", "mlx-assay"), case_sensitive=False)

PROFILE_EXAMPLES = """\b
Examples:
  mlx-assay kv profile out
  mlx-assay kv profile out --kv-bits 4 --text book.txt --tokens 2048
  mlx-assay kv profile out --max-size 2GB --context 32768"""

SAVE_EXAMPLES = """\b
Examples:
  mlx-assay kv save out --prompt-file manual.txt -o manual.safetensors
  mlx-assay generate out --prompt-cache manual.safetensors --prompt " How do I reset it?\""""

CONVERT_EXAMPLES = """\b
Examples:
  mlx-assay kv convert manual.safetensors -o for-swift.safetensors --layout swift --kv-bits 8"""

EXAMPLES = """\b
Examples:
  mlx-assay kv profile out --max-kl 0.005
  mlx-assay kv save out --prompt-file manual.txt -o manual.safetensors
  mlx-assay kv convert manual.safetensors -o for-swift.safetensors --layout swift"""

_output = click.option("-o", "--output", type=_PATH, required=True, metavar="FILE")
_bits = click.option("--kv-bits", "bits", type=int, metavar="N", help="2, 3, 4, 5, 6, 8, or 16 for floats.")
_nearest = click.option(
    "--nearest", is_flag=True, help="If the layout cannot hold the setting, write the nearest that it can."
)
_trust = click.option(
    "--trust-remote-code", is_flag=True, help="Let the folder's tokenizer run its own code."
)


@click.group("kv", epilog=EXAMPLES)
def command() -> None:
    """Measure KV-cache quantization, and save and convert prompt caches."""


@command.command("profile", epilog=PROFILE_EXAMPLES)
@click.argument("folder", type=_PATH, metavar="DIR")
@click.option(
    "--max-kl", type=float, metavar="X", help="Find the smallest cache within this KL. Default: 0.01."
)
@click.option("--max-size", metavar="SIZE", help="Find the best cache that fits a size, such as 2GB.")
@click.option(
    "--kv-bits",
    "bits",
    type=int,
    metavar="N",
    help="Find the best cache in the size of mlx-lm's N-bit cache.",
)
@click.option("--context", type=int, metavar="N", help="Sizes are for N tokens. Default: 2,048 or more.")
@click.option("--text", type=_PATH, metavar="FILE", help="The text to measure on. Default: built-in texts.")
@click.option(
    "--tokens", type=int, default=1024, show_default=True, metavar="N", help="Of each text. At least 512."
)
@_trust
@json_option
def profile(folder: Path, as_json: bool, **options: Any) -> None:
    """Measure what each width costs this model, and store the best setting in its folder."""
    from mlx_assay.quantize.kv.profile.api import profile as measure

    result = measure(folder, **options)
    if as_json:
        print_json(result.model_dump(mode="json"))
        return

    def figure(kl: float | None) -> str:
        return "cannot run" if kl is None else f"{kl:.5f}"

    print_text("On short probes:")
    print_table(
        ("Bits", f"Bytes at {result.context:,}", "KL", "Keys alone", "Values alone", "KL in mlx-lm"),
        (
            (
                str(row.bits),
                format_bytes(row.bytes),
                *map(figure, (row.kl, row.keys, row.values, row.stock_kl)),
            )
            for row in result.widths
        ),
    )
    print_text("\n".join(["", *result.summary(), f"`mlx-assay generate {folder}` now uses this setting."]))


@command.command("save", epilog=SAVE_EXAMPLES)
@click.argument("folder", metavar="DIR")
@click.option("--prompt", metavar="TEXT")
@click.option("--prompt-file", type=_PATH, metavar="FILE")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--raw", is_flag=True, help="Leave out the chat template.")
@_output
@click.option("--layout", type=_LAYOUTS, default="mlx-lm", show_default=True)
@_bits
@_nearest
@_trust
@json_option
def save(folder: str, prompt: str | None, prompt_file: Path | None, as_json: bool, **options: Any) -> None:
    """Read a prompt once, so that `generate --prompt-cache` can go on from it."""
    from mlx_assay.checkpoint.text import read_text
    from mlx_assay.quantize.kv.prompts import save_prompt

    if (prompt is None) == (prompt_file is None):
        raise InputError("Give the text to save with either --prompt or --prompt-file.")
    text = read_text(user_path(prompt_file)) if prompt_file else prompt or ""
    _print_saved(save_prompt(folder, text, **options), as_json)


@command.command("convert", epilog=CONVERT_EXAMPLES)
@click.argument("path", type=_PATH, metavar="FILE")
@_output
@click.option("--layout", type=_LAYOUTS, required=True)
@_bits
@_nearest
@click.option("--model", metavar="DIR", help="Record the model that another tool's file is for.")
@json_option
def convert(as_json: bool, **options: Any) -> None:
    """Rewrite a prompt cache for another runtime, or at another width."""
    from mlx_assay.quantize.kv.prompts import convert_prompt

    _print_saved(convert_prompt(**options), as_json)


def _print_saved(saved: Any, as_json: bool) -> None:
    if as_json:
        print_json(asdict(saved))
        return
    tokens = "a recurrent state" if saved.tokens is None else f"{saved.tokens:,} tokens"
    print_text(f"{saved.file}: {tokens} for {saved.layout}, {format_bytes(saved.bytes)}, as {saved.width}")
