"""The seam to a file system. This one is the local disk; `remote` has the others."""

import glob
import os
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from ..core.errors import CheckpointError, NotFoundError
from .files import File

_T = TypeVar("_T")
_R = TypeVar("_R")

_KEPT_OPEN = 32


class Store:
    caveat = ""  # ends a message that says that something is not there

    @property
    def can_list(self) -> bool:
        """If not, `names_in` finds only the usual names."""
        return True

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """Say what is at a path. A broken link counts as a file, so that it is reported."""
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder or "."))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise NotFoundError(f"cannot list the folder: {error.strerror}", folder) from None

    def glob(self, pattern: str) -> list[str]:
        folder, name = os.path.split(pattern)
        return glob.glob(os.path.join(glob.escape(folder), name)) or glob.glob(pattern)

    def file(self, path: str) -> File:
        """Return a file for a passing look, which holds no descriptor."""
        return File(path)

    def files(self, paths: Sequence[str]) -> list[File]:
        """Return a checkpoint's files. Only the first few stay open, as there may be thousands."""
        return [File(path, keep_open=index < _KEPT_OPEN) for index, path in enumerate(paths)]

    def refuses(self, path: str) -> bool:
        """Say whether a path only seems absent, because the store would not tell."""
        return False

    def check_rank_is_known(self, rank: str) -> None:
        """Raise if the file of a rank only seems absent, as the others would pass for the whole."""
        if self.refuses(rank):
            raise CheckpointError(
                "the server answers 403, so it is unknown whether this rank exists, and without it "
                "the model would look smaller; get access to the whole folder, by a URL that can "
                "list it or that answers 404 for what is absent",
                rank,
            )

    def spelled(self, path: str) -> str:
        """Return what opens a path afresh, with any secrets that the store has kept out of it."""
        return path

    def map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """Call a function that makes a few small reads on each item, together if reads are slow."""
        return [function(item) for item in items]


LOCAL = Store()
