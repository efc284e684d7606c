"""Writes TensorFlow's V1 and V2 formats. They share their prefixes, so each replaces the other."""

import os
from collections.abc import Mapping, Sequence

from ...catalog import encode_name
from ...catalog.sources import Source
from ...storage.files import File
from ...storage.output import Output
from .. import names
from ..writer import FormatWriter, Share, shards_of
from . import v1_writer, v2_writer
from .table import is_table


class _TensorFlowWriter(FormatWriter):
    @classmethod
    def refusal(cls, source: Source) -> str | None:
        if not source.name or encode_name(source.name)[0] == 0:
            return "that cannot be a name, as such keys hold TensorFlow's own records"
        if source.dtype.name == "variant" or not source.dtype.enum:
            return f"{source.dtype.name} is not written to TensorFlow's formats"
        return None

    def existing(self) -> list[str]:
        single = filter(self._is_in_the_way, filter(os.path.lexists, [self.path]))
        index = filter(os.path.lexists, [self.path + ".index"])
        shards = filter(self._is_in_the_way, shards_of(self.path, names.SHARD))
        return [*single, *index, *shards, *shards_of(self.path, names.DATA)]

    def _is_in_the_way(self, path: str) -> bool:
        """Judge a file that is named as V1's are. Data sets are sharded under the same names."""
        return is_table(File(path))


class V1Writer(_TensorFlowWriter):
    format = "tf-v1"

    def __init__(self, path: str, shards: int) -> None:
        super().__init__(path, shards)
        self._paths = names.shard_paths(path, shards) if shards > 1 else [path]
        self._own = {path, *self._paths}  # a file at the prefix would hide the shards
        if names.DATA.fullmatch(self._paths[0]):
            raise ValueError(f"shards of {path!r} would pass for V2's data files; rename it")

    @classmethod
    def refusal(cls, source: Source) -> str | None:
        if source.dtype.name not in v1_writer.WRITABLE:
            return f"V1 has no {source.dtype.name}"
        return super().refusal(source)

    @classmethod
    def ordered(cls, share: Share) -> Share:
        return sorted(share, key=lambda part: v1_writer.key_of(*part))

    def _is_in_the_way(self, path: str) -> bool:
        return path in self._own or super()._is_in_the_way(path)

    def write(self, output: Output, shares: Sequence[Share], metadata: Mapping[str, str]) -> None:
        for path, share in zip(self._paths, shares):
            with output.create(path) as out:
                v1_writer.write_shard(out, share)


class V2Writer(_TensorFlowWriter):
    format = "tf"

    def write(self, output: Output, shares: Sequence[Share], metadata: Mapping[str, str]) -> None:
        placed = []
        for shard, path in enumerate(names.data_paths(self.path, len(shares))):
            with output.create(path) as out:
                placed += v2_writer.write_data(out, shard, shares[shard])
        with output.create(self.path + ".index") as out:
            v2_writer.write_index(out, len(shares), placed)
