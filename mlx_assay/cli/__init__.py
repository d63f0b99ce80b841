"""The `mlx-assay` command.

Each module here that exports a `command` is a subcommand. They import the library inside their callbacks,
so that `--help` loads nothing heavy.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from mlx_assay import __version__
from mlx_assay.cli.output import OWES_JSON, print_json
from mlx_assay.disk import is_out_of_room
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.log import notice
from mlx_assay.upstream.mlx_lm_import import defer_mlx_lm_imports

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay generate out --prompt "Why is the sky blue?"

Exit status: 0 done, 1 a check failed, 2 bad input, 130 interrupted."""


class Commands(click.Group):
    """Gives each way of ending its exit status, and its JSON if `--json` was asked for."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[OWES_JSON] = "--json" in args
        with _explained(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _explained(ctx):
            return super().invoke(ctx)


@contextmanager
def _explained(ctx: click.Context) -> Iterator[None]:
    def end(status: int, label: str, message: object) -> NoReturn:
        notice(f"{label}: {message}")
        if ctx.meta[OWES_JSON]:
            print_json({"error": str(message)})
        ctx.exit(status)

    try:
        yield
    except CheckFailed as error:
        end(1, "Failed", error)
    except InputError as error:
        end(2, "Error", error)
    except click.ClickException as error:
        if ctx.meta[OWES_JSON]:
            print_json({"error": error.format_message()})
        raise
    except (KeyboardInterrupt, click.Abort):
        end(130, "Stopped", "The command was interrupted.")
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else str(error)
        end(
            2, "Error", f"{cause}. Make room on that disk, and try again." if is_out_of_room(error) else cause
        )


@click.group(
    "mlx-assay", cls=Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
def cli() -> None:
    """Convert Hugging Face checkpoints to MLX, quantize them, and prove the result against PyTorch."""


for found in pkgutil.iter_modules(__path__):
    if command := getattr(importlib.import_module(f"{__name__}.{found.name}"), "command", None):
        cli.add_command(command)


def main() -> None:
    defer_mlx_lm_imports()
    cli()
