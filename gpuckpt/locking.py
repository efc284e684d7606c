"""Lets one thread, process or host at a time change the files of a destination."""

import contextlib
import errno
import fcntl
import os
import warnings
import zlib
from collections.abc import Iterator

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold the lock of `path`, a hidden file beside it that exists only meanwhile.

    The kernel frees the lock of a killed holder, and the next holder removes its file. Locking the
    folder would need no file, but NFS shows such a lock to no other host.
    """
    folder, name = os.path.split(path)
    digest = zlib.crc32(os.fsencode(name.casefold()))  # the name itself may be too long to extend
    lock = os.path.join(folder, f".gpuckpt-{digest:08x}.lock")
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with contextlib.suppress(OSError):  # the next writer may be another user
                os.fchmod(descriptor, 0o666)
            if not _acquire(descriptor, lock):
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(lock)
                with contextlib.suppress(OSError):  # closing is not enough if a fork shares it
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            return
        finally:
            os.close(descriptor)


def _acquire(descriptor: int, lock: str) -> bool:
    """Wait for the lock, and say whether it counts: its last holder may have removed the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return os.path.samestat(os.fstat(descriptor), os.stat(lock))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        if error.errno not in _NO_LOCKS:
            raise
    folder = os.path.dirname(lock) or "."
    message = f"{folder}: its file system has no locks, so save to a path one writer at a time"
    warnings.warn(message, stacklevel=1)
    return True
