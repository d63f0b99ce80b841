"""The errors that reach users as one short message, with no traceback."""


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


class CheckFailed(Exception):
    """A model did not pass a check. The command exits with status 1."""


def unexpected(error: Exception) -> str:
    """The message for an exception that nothing foresaw. It blames neither the user nor the folder."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return (
        f"An unexpected {type(error).__name__} stopped it: {first_line}. This is probably a bug in "
        "mlx-assay. Run `mlx-assay --debug` with the same arguments for the traceback, and report it."
    )
