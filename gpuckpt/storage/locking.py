"""Lets one thread, process or host at a time change the files of a destination."""

import contextlib
import errno
import fcntl
import os
import warnings
import zlib
from collections.abc import Iterator

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_REMOVED = (errno.ENOENT, errno.ESTALE)


def hidden_prefix(path: str) -> str:
    """Return how the hidden files that serve `path` begin. Its own name may be too long for it."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".gpuckpt-{zlib.crc32(os.fsencode(name.casefold())):08x}-")


@contextlib.contextmanager
def locked(path: str) -> Iterator[bool]:
    """Hold the lock of `path`, a hidden file beside it, and say whether its file system has locks.

    The kernel frees the lock of a killed holder, and the next holder removes its file. Locking the
    folder would need no file, but NFS shows such a lock to no other host.
    """
    lock = hidden_prefix(path) + "lock"
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with contextlib.suppress(OSError):  # the next writer may be another user
                os.fchmod(descriptor, 0o666)
            has_locks = _acquire(descriptor, path)
            if has_locks and not _is_at(descriptor, lock):
                continue  # its last holder has removed this file, so others will not wait for it
            try:
                yield has_locks
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(lock)
                with contextlib.suppress(OSError):  # closing is not enough if a fork shares it
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            return
        finally:
            os.close(descriptor)


def _acquire(descriptor: int, path: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            message = f"{path}: its file system has no locks, so let one writer save at a time"
            warnings.warn(message, stacklevel=1)
            return False
        if error.errno not in _REMOVED:
            raise
    return True


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        if error.errno not in _REMOVED:
            raise
        return False
