"""`iterate`: a stream of verified tensors, read ahead in bounded memory."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy.typing as npt

from .. import devices
from ..core.dtypes import Array, NumpyDType, cast_target
from ..core.errors import release_frames
from ..engine import Draft, make_plan, streamed, taken
from ..engine.sharing import Sharing
from ..engine.team import Team
from . import loading
from .checkpoint import Readable, reading
from .loading import Home

Choice: TypeAlias = Iterable[str] | Callable[[str], object] | None

MAX_BYTES = 512 << 20


def iterate(
    path: Readable,
    names: Choice = None,
    device: str = "auto",
    dtype: npt.DTypeLike | None = None,
    max_bytes: int = MAX_BYTES,
    *,
    verify: bool = True,
    allow_overflow: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[tuple[str, Array]]:
    """Yield (name, array) in file order, while other threads read what comes next.

    >>> for name, array in gpuckpt.iterate("model.safetensors", lambda name: "mlp" in name):
    ...     weights[name] = quantise(array)

    Each array is verified, complete and the caller's for good. Reading runs ahead by at most
    `max_bytes`, or by one tensor if that is larger. The other options are those of `load`.
    """
    chosen = devices.choose(device)
    home, cast = Home(lambda dtype: chosen), cast_target(dtype)
    return stream(path, names, home, cast, max_bytes, verify, allow_overflow, storage_options)


def stream(
    path: Readable,
    names: Choice,
    home: Home,
    cast: NumpyDType | None,
    max_bytes: int,
    verify: bool,
    allow_overflow: bool,
    storage_options: Mapping[str, Any] | None,
    wrap: Callable[[Any], Any] = lambda array: array,
    team: Team | None = None,
) -> Iterator[tuple[str, Any]]:
    """Check the path and the names now, and return what reads as it is advanced."""
    if max_bytes < 0:
        raise ValueError(f"max_bytes cannot be {max_bytes}")

    def tensors() -> Iterator[Any]:
        with team or contextlib.nullcontext(), reading(path, storage_options) as catalog:
            wanted = filter(names, loading.chosen(catalog, None)) if callable(names) else names
            # A slab is held as long as any of its tensors is, so it must be small beside the bound.
            load = loading.prepare(
                catalog, loading.chosen(catalog, wanted), home, cast, max_bytes // 8
            )
            arrays = _arrays(load, max_bytes, verify, allow_overflow, team)
            yield None
            with contextlib.closing(arrays):
                # A loop's variable would keep alive an array that the caller has dropped.
                yield from map(lambda array, name: (name, wrap(array)), arrays, load.names)

    def releasing() -> Iterator[Any]:
        try:
            yield from tensors()
        except BaseException as error:
            release_frames(error, earlier)
            raise

    earlier, results = sys.exception(), releasing()
    next(results)
    return results


def _arrays(
    load: loading.Load, max_bytes: int, verify: bool, allow_overflow: bool, team: Team | None
) -> Generator[Any, None, None]:
    _, selection, requests, targets = load
    if team is None:
        plan = make_plan(Draft(selection, requests, targets, verify), streams=True)
        return streamed(plan, targets, max_bytes, allow_overflow)
    # One round is with the caller and two are being read. The rest is for tensors that are begun.
    sharing = Sharing(team, selection, requests, targets, True, verify, max(1, max_bytes // 4))
    return taken(sharing.exchange(allow_overflow).completing(), targets)
