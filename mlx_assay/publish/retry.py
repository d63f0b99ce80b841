"""Try again where the Hub client does not, and explain what it raises."""

import json
from collections.abc import Callable
from time import sleep
from typing import TypeVar

import httpx2
from huggingface_hub import errors
from huggingface_hub.utils import get_session, parse_ratelimit_headers

from mlx_assay.errors import InputError
from mlx_assay.log import notice

Result = TypeVar("Result")

WAITS = (1, 2, 4, 8, 16, 32)
"""Seconds before each further try."""
_LONGEST_WAIT = 300
# By default the client waits for ever on a connection that has gone silent.
_TIMEOUT = httpx2.Timeout(300, connect=30)
# 409 and 412 mean that another commit got in first, so the repo is read again.
_PASSING = (408, 409, 412, 429, 500, 502, 503, 504)


def retried(action: Callable[[], Result], doing: str, *, waits: int | None = None) -> Result:
    """`action` must be safe to repeat after any failure. `doing` completes "while ..." in messages."""
    remaining = list(WAITS[:waits])
    while True:
        session = get_session()
        usual, session.timeout = session.timeout, _TIMEOUT
        try:
            return action()
        except errors.OfflineModeIsEnabled:
            raise InputError("HF_HUB_OFFLINE is set, so the Hub cannot be reached. Unset it.") from None
        except (httpx2.HTTPError, RuntimeError, ValueError, OSError) as error:
            trouble, asked = _passing_trouble(error, doing)
        finally:
            session.timeout = usual
        if not remaining:
            raise InputError(f"{trouble} while {doing}. Run the same command again to go on from here.")
        wait = max(remaining.pop(0), min(asked, _LONGEST_WAIT))
        notice(f"{trouble} while {doing}. Trying again in {wait} s")
        sleep(wait)


def _passing_trouble(error: Exception, doing: str) -> tuple[str, int]:
    """What went wrong, and the seconds that the Hub asks us to wait. A lasting error is raised."""
    # The client wraps a failed upload and a refused card, and parses an error page as JSON.
    cause = error.__cause__ if type(error) in (RuntimeError, ValueError) and error.__cause__ else error
    if isinstance(cause, httpx2.TransportError | ConnectionError | errors.LocalEntryNotFoundError):
        return "The connection to the Hub failed", 0
    if isinstance(cause, json.JSONDecodeError):
        return "The Hub's answer was garbled", 0
    if not isinstance(cause, errors.HfHubHTTPError):
        if isinstance(error, OSError):
            raise error
        raise InputError(f"The Hub client failed while {doing}: {error}") from None
    status, headers = cause.response.status_code, cause.response.headers
    if status not in _PASSING:
        reason = str(error) if isinstance(error, ValueError) else cause.server_message or "no reason given"
        raise InputError(f"The Hub answered {status} while {doing}: {' '.join(reason.split())}") from None
    limit, asked = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    seconds = (
        limit.reset_in_seconds if limit and not limit.remaining else int(asked) if asked.isdecimal() else 0
    )
    return f"The Hub answered {status}", seconds
