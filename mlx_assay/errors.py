"""The errors that reach users as one short message, with no traceback."""

from collections.abc import Callable


class InputError(Exception):
    """Bad input. The message gives the cause and the way out; the command exits with status 2."""


class DownloadFailed(InputError):
    """Trying again may work, so unfinished work is kept."""


class UntrustedCode(InputError):
    def __init__(self, model_type: object) -> None:
        super().__init__(
            f"Only the checkpoint's own code defines {model_type!r} for PyTorch. "
            "Read that code, then add --trust-remote-code."
        )


class ContextNeeded(InputError):
    """A LongRoPE model has two sets of factors, and a folder for mlx-lm holds one."""

    def __init__(self, short: int, long: int, command: Callable[[int], str] = "--context {}".format) -> None:
        self.short, self.long = short, long
        super().__init__(
            "This model has one set of RoPE factors for short sequences and one for long, and mlx-lm holds "
            "only one. Choose the longest sequence that the folder is for.\n"
            f"Up to {short:,} tokens, and exact (--cap-context does the same):\n  {command(short)}\n"
            f"Up to {long:,} tokens, and less exact on the first {short:,}:\n  {command(long)}"
        )


class CheckFailed(Exception):
    """A model did not pass a check. The command exits with status 1."""


def unexpected(error: Exception) -> str:
    """The message for an exception that nothing foresaw. It blames neither the user nor the folder."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return (
        f"An unexpected {type(error).__name__} stopped it: {first_line}. This is probably a bug in "
        "mlx-assay. Run `mlx-assay --debug` with the same arguments for the traceback, and report it."
    )
