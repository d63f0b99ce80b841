"""Tell an exception of a model's definition from a bug in the code that verifies it.

The two call each other: we call the model, its modules call our taps, and the taps call the modules.
Each crossing is marked, so only what the definition itself raises becomes a `DefinitionError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mlx_assay.tasks.probes import Probe


class DefinitionError(Exception):
    """An MLX model's definition raised on the config or the tensors that it was given.

    This alone blames nobody. A folder is at fault only if the same call works with the source's.
    """

    probe: Probe | None = None
    """The input on which the model raised, if it got that far."""


class _OurError(BaseException):
    """Carries an exception of ours up through the definition's frames, past any `except Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def in_definition() -> Iterator[None]:
    """Mark a call into a model's definition."""
    try:
        yield
    except _OurError as carrier:
        raise carrier.error from carrier.error.__cause__
    except (DefinitionError, OSError, MemoryError):
        raise
    except Exception as error:
        raise DefinitionError(f"{type(error).__name__}: {str(error).strip()[:200].rstrip('.')}") from error


@contextmanager
def in_our_code() -> Iterator[None]:
    """Mark code of ours that a definition calls back, such as a tap or the loading of a block."""
    try:
        yield
    except DefinitionError:
        raise
    except Exception as error:
        raise _OurError(error) from error
