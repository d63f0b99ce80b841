"""The `mlx-assay` command.

Each module here that exports a `command` is a subcommand. They import the library inside their callbacks,
so that `--help` loads nothing heavy.
"""

import atexit
import gc
import importlib
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import click

from mlx_assay import __version__
from mlx_assay.cli.output import OWES_JSON, print_json
from mlx_assay.disk import is_out_of_room
from mlx_assay.errors import CheckFailed, InputError, unexpected
from mlx_assay.log import logger
from mlx_assay.macos import allow_open_files, awake
from mlx_assay.upstream.mlx_lm.startup import defer_mlx_lm_imports

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay generate out --prompt "Why is the sky blue?"

Exit status: 0 done, 1 a check failed, 2 bad input or a check that could not run, 130 interrupted."""


_OWNS_PROCESS = "main"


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
        logger.debug("The traceback:", exc_info=True)
        logger.error("%s: %s", label, message)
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
    except (BrokenPipeError, click.exceptions.Exit):
        raise
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else str(error)
        end(
            2, "Error", f"{cause}. Make room on that disk, and try again." if is_out_of_room(error) else cause
        )
    except Exception as error:
        # A program or a test that calls the commands itself gets the exception.
        if ctx.obj != _OWNS_PROCESS:
            raise
        end(2, "Error", unexpected(error))


@click.group(
    "mlx-assay", cls=Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
@click.pass_context
def cli(ctx: click.Context, debug: bool) -> None:
    """Convert Hugging Face checkpoints to MLX, quantize them, and prove the result against PyTorch."""
    allow_open_files()
    ctx.with_resource(awake())
    if debug:
        ctx.call_on_close(partial(logger.setLevel, logger.level))
        logger.setLevel(logging.DEBUG)


for found in pkgutil.iter_modules(__path__):
    if command := getattr(importlib.import_module(f"{__name__}.{found.name}"), "command", None):
        cli.add_command(command)


def main() -> None:
    defer_mlx_lm_imports()
    # Importing PyTorch and transformers makes a million lasting objects, which each collection walks.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    cli(obj=_OWNS_PROCESS)
