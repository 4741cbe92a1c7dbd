"""Errors that the user can put right, and how a command reports them."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Its message names the cause, so it needs no traceback."""


@contextmanager
def short_errors(*others: type[Exception]) -> Iterator[None]:
    """Wrap a command's body: a user's or the system's error ends it with one line and a non-zero status."""
    expected: tuple[type[Exception], ...] = (UserError, OSError, FloatingPointError, MemoryError, *others)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
