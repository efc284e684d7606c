"""A file's structure is taken apart as if it were sound, and Python's own errors show if not."""

import contextlib
import struct
from collections.abc import Iterator

from ...core.errors import CheckpointError

MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error)


def symptom(error: Exception) -> str:
    """Describe one of MALFORMED, whose text may quote any amount of the file."""
    return f"{type(error).__name__}: {str(error)[:200]}"


@contextlib.contextmanager
def laid_out_as(expected: str, path: str | None = None) -> Iterator[None]:
    """Report whatever is wrong within the block as a fault of the file at `path`."""
    try:
        yield
    except MALFORMED as error:
        cause = f"it is not laid out as {expected} ({symptom(error)})"
        raise CheckpointError(cause, path) from None
    except CheckpointError as error:
        raise error.at(path) from None
