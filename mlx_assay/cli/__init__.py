"""The `mlx-assay` command.

Each module here that exports a `command` is a subcommand. They import the library inside their callbacks,
so that `--help` loads nothing heavy.
"""

import importlib
import pkgutil
from typing import Any

import click

from mlx_assay import __version__
from mlx_assay.cli.startup import defer_mlx_lm_imports
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.progress import notice

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay generate out --prompt "Why is the sky blue?"

Exit status: 0 done, 1 a check failed, 2 bad input."""


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CheckFailed as error:
            notice(f"Failed: {error}")
            ctx.exit(1)
        except InputError as error:
            notice(f"Error: {error}")
            ctx.exit(2)
        except BrokenPipeError:
            raise
        except OSError as error:
            notice(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
            ctx.exit(2)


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
