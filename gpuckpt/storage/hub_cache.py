"""Checks files in the Hugging Face cache, which names each large file for its SHA-256.

REPOSITORY/snapshots/COMMIT/NAME  a link to  REPOSITORY/blobs/SHA256
"""

import hashlib
import os
import re

from ..core.errors import CheckpointError
from .files import File

_MOST_LINKS = 40
_STEP = 1 << 20


def promised_digest(file: File) -> str | None:
    """Return the SHA-256 that names a file's blob, if the file is in such a cache."""
    if file.remote or file.fault:
        return None
    path = file.path
    # The blob may be a link in turn, so the end of the chain need not have the name.
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        if re.fullmatch("[0-9a-f]{64}", name):
            repository, inner = os.path.split(os.path.realpath(folder))
            if inner == "blobs" and os.path.isdir(os.path.join(repository, "snapshots")):
                return name
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def check_digest(file: File) -> None:
    if (promised := promised_digest(file)) is None:
        return
    digest = hashlib.sha256()
    for offset in range(0, file.size, _STEP):
        digest.update(file.read(offset, min(_STEP, file.size - offset)))
    file.check_unchanged()
    if digest.hexdigest() != promised:
        raise CheckpointError(
            f"its SHA-256 is {digest.hexdigest()}, but the Hugging Face cache stored it as "
            f"{promised}; fetch it again with `hf download --force-download`",
            file.path,
        )
