"""The same facts as `records` has, for many tensors or slices at once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.columns import Column, Table, numbered
from ..core.errors import CheckpointError
from ..storage.files import File
from .extent import Codec, Extent
from .records import FAULTY, RAW, Form, Kind, Piece


class Tensors(NamedTuple):
    """Every tensor of a catalog, by its row."""

    kinds: Sequence[Kind]
    kind: Column
    faults: Mapping[int, CheckpointError]  # the kind of these is FAULTY

    @classmethod
    def of(cls, described: Sequence[Kind | CheckpointError]) -> "Tensors":
        faults = {row: e for row, e in enumerate(described) if isinstance(e, CheckpointError)}
        kinds = (kind if isinstance(kind, Kind) else FAULTY for kind in described)
        return cls(*numbered(kinds), faults)


@dataclass(eq=False, repr=False)
class Places(Table):
    """A row for each piece: first its extent, then its own bytes within that."""

    file: Column
    start: Column
    length: Column
    checksum: Column
    codec: Column
    offset: Column
    size: Column
    form: Column


class Pieces(NamedTuple):
    """Located slices. The columns `file`, `codec` and `form` index the lists here."""

    places: Places
    files: Sequence[File]
    codecs: Sequence[Codec]
    forms: Sequence[Form]
    faults: Mapping[int, CheckpointError]  # the rows of these say nothing, but can be indexed with

    @classmethod
    def of(cls, found: Iterable[Piece | CheckpointError]) -> "Pieces":
        files: dict[File, int] = {}
        codecs: dict[Codec, int] = {}
        forms = {RAW: 0}
        rows, faults = [], {}
        for number, piece in enumerate(found):
            if isinstance(piece, CheckpointError):
                faults[number] = piece
                rows.append((0,) * len(Places.__dataclass_fields__))
                continue
            extent = piece.extent
            file = files.setdefault(extent.file, len(files))
            codec = codecs.setdefault(extent.codec, len(codecs))
            form = forms.setdefault(piece.form, len(forms))
            whole = file, extent.offset, extent.size, extent.checksum, codec
            rows.append((*whole, piece.offset, piece.size, form))
        return cls(Places.of(rows), list(files), list(codecs), list(forms), faults)

    def piece(self, row: int) -> Piece:
        places = self.places
        extent = Extent(
            self.files[places.file[row]],
            places.start.item(row),
            places.length.item(row),
            places.checksum.item(row),
            self.codecs[places.codec[row]],
        )
        form = self.forms[places.form[row]]
        return Piece(extent, places.offset.item(row), places.size.item(row), form)
