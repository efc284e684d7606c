"""What a format provides so that checkpoints can be written in it."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeAlias

from ..catalog.sources import Source
from ..core.geometry import Box
from ..storage.output import Output
from ..storage.store import LOCAL
from .names import DATA, NUMBERED, SHARD

Share: TypeAlias = list[tuple[Source, Box]]  # what goes into one data file


class FormatWriter(ABC):
    """The files of one checkpoint that is about to be written. Making one checks its path."""

    format: ClassVar[str]
    suffix: ClassVar[str] = ""  # of the paths that mean this format and no other
    holds_partitions: ClassVar[bool] = True

    def __init__(self, path: str, shards: int) -> None:
        if not os.path.basename(path) or os.path.isdir(path):
            example = os.path.join(path, "model")
            raise ValueError(
                f"{path!r} is a folder; name a file, as in {example + '.safetensors'!r}, or for "
                f"TensorFlow's formats add a prefix, as in {example!r}"
            )
        if path.endswith(".index") or any(p.fullmatch(path) for p in (DATA, SHARD, NUMBERED)):
            raise ValueError(f"{path!r} is named like one of several files; give the prefix alone")
        self.path, self.shards = path, shards

    @classmethod
    @abstractmethod
    def refusal(cls, source: Source) -> str | None:
        """Say why the format cannot hold a tensor, if it cannot."""

    @classmethod
    def metadata_refusal(cls, key: str, value: str) -> str | None:
        """Say why the format cannot hold an item of metadata, if it cannot."""
        return f"format '{cls.format}' holds no metadata"

    @abstractmethod
    def existing(self) -> list[str]:
        """List the files of any checkpoint at the path, as one left over could hide the new one.

        Those that make it openable come first, and a single file before an index, or it would
        show again when the index goes.
        """

    @classmethod
    def ordered(cls, share: Share) -> Share:
        """Return a file's parts in the order in which it holds them, and `write` needs them."""
        return share

    @abstractmethod
    def write(self, output: Output, shares: Sequence[Share], metadata: Mapping[str, str]) -> None:
        """Create the files, with the one that makes the checkpoint openable last."""


def shards_of(stem: str, pattern: re.Pattern[str]) -> list[str]:
    """List the files beside `stem` that match a pattern whose first group is its name."""
    folder, name = os.path.split(stem)
    matches = map(pattern.fullmatch, LOCAL.names_in(folder))
    return [os.path.join(folder, match[0]) for match in matches if match and match[1] == name]
