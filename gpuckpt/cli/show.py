"""Show a tensor's values, statistics and saved slices."""

import argparse
import math
import re

import numpy as np

from ..api import checkpoint
from ..api.plain_entries import plain_of
from ..api.summary import summarize
from ..catalog.sources import Source, reporting
from ..core import geometry, regions
from ..core.errors import CheckpointError, printable
from ..core.text import counted, size_text, table
from .terminal import FOUND, OK, add_path, complain, opened, progress_bar
from .tiling import draw

_FEW, _MANY = 64, 4096  # values to show unasked, and of a region


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    parser.add_argument("name", help="the tensor")
    parser.add_argument("region", nargs="?", help="a part of it, such as '[0:4, :8]'")


def run(arguments: argparse.Namespace) -> int:
    from ..mapping.contents import Contents
    from ..mapping.matching import Matches
    from ..mapping.rules import Rule

    name = arguments.name
    rule = Rule(re.escape(name), region=arguments.region)
    with opened(arguments) as ckpt:
        info, catalog = ckpt[name], checkpoint.catalog_of(ckpt)
        regions.resolve(arguments.region, info.shape)  # a wrong region is not damage
        size = "" if info.dtype.hasobject else f", {size_text(info.nbytes)}"
        inferred = " (inferred from its slices)" if info.shape_is_inferred else ""
        print(printable(f"{name}: {info.stored_dtype} {list(info.shape)}{inferred}{size}"))
        print(f"\n{draw(catalog, catalog.row(name))}\n")
        try:
            matches = Matches(catalog, [rule], lambda other: other != name)
            source = Contents(matches, whole=False).sources[name]
            print(_values(source, _MANY if arguments.region else _FEW))
            if not source.dtype.numpy.hasobject and math.prod(source.shape) > 1:
                print(f"\n{_statistics(source)}")
        except CheckpointError as error:
            for problem in error.problems:
                complain(problem)
            return FOUND
    return OK


def _values(source: Source, most: int) -> str:
    shape = list(source.shape)
    while math.prod(shape) > most:
        shape[shape.index(max(shape))] = min(max(shape) - 1, max(max(shape) // 2, 6))
    if 0 in shape:
        return "no values"
    corner = geometry.whole(tuple(shape))
    array = source.fetch(corner)
    if array.dtype.hasobject and not shape and (plain := plain_of(array.item())):
        return printable(f"value {plain}")
    if array.dtype.kind not in "biufcO" or array.dtype.isbuiltin != 1:
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    text = np.array2string(array, 100, 5, threshold=most, formatter={"object": _short})
    part = "" if tuple(shape) == source.shape else f" {geometry.describe(corner)}"
    return f"values{part}\n{text}"


def _short(item: object) -> str:
    assert isinstance(item, bytes)
    return repr(item) if len(item) <= 80 else f"{item[:60]!r}... ({size_text(len(item))})"


def _statistics(source: Source) -> str:
    with progress_bar("show") as progress:
        found = summarize(*reporting([source], progress))
    lines = [f"{counted(found.nans, 'NaN')}, {found.infinities:,} infinite"]
    if found.finite:
        what = "magnitudes: " if source.dtype.numpy.kind == "c" else ""
        least, greatest = (
            f"{n:.6g}" if isinstance(n, float) else n for n in (found.least, found.greatest)
        )
        lines[0] = f"{what}min {least}, max {greatest}, mean {found.mean:.6g}, {lines[0]}"
    if found.histogram:
        tallest = max(count for _, _, count in found.histogram)
        rows = [
            (f"{low:.4g}", "to", f"{high:.4g}", f"{count:,}", "#" * -(-40 * count // tallest))
            for low, high, count in found.histogram
        ]
        lines.append(table(rows, right=(0, 2, 3)))
    return "\n".join(lines)
