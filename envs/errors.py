"""Errors that the user can put right, and how a command reports them."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class UserError(ValueError):
    """Its message names the cause, so it needs no traceback."""


def require_finite(values: Any) -> Any:
    """An array or a tensor, as it came, unless training has diverged."""
    if not (abs(values) < math.inf).all():
        raise FloatingPointError("a loss, a weight or a network's output is not finite. The last checkpoint is kept")
    return values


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
