"""The shape and dtype of each tensor that rules make, where no destination gives them."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..catalog import Kind
from ..core import regions
from ..core.columns import distinct
from ..core.dtypes import DType, NumpyDType, from_numpy
from ..core.errors import CheckpointError, MismatchError
from ..core.geometry import Shape
from .fusions import Fusions
from .matching import Matches
from .route import cut_of, reshaped
from .rules import Rule
from .scales import is_cast


class Outcome(NamedTuple):
    shape: Shape
    dtype: DType


def outcomes_of(matches: Matches, cast: NumpyDType | None) -> dict[str, Outcome]:
    catalog, described = matches.catalog, matches.catalog.tensors
    kept = (~np.array([rule.drop for rule in matches.rules])[matches.rule]).nonzero()[0]
    source, targets = matches.source[kept], [matches.target[at] for at in kept.tolist()]
    groups, group = distinct(
        described.kind[source],
        matches.rule[kept],
        is_cast(catalog, source, cast),
        matches.scale[kept] >= 0,
    )
    firsts = np.unique(group, return_index=True)[1].tolist()
    outcomes = []
    for (_, rule, casts, scales), first in zip(groups, firsts):
        kind = catalog.kind_at(source.item(first))
        try:
            shape = _shape_after(kind, matches.rules[rule])
        except ValueError as error:
            name = catalog.listing[source[first]]
            raise MismatchError(f"for '{targets[first]}', {error}", catalog.path, name) from None
        dtype = (
            from_numpy(np.dtype(np.float32) if cast is None else cast)
            if casts or scales
            else kind.dtype
        )
        outcomes.append(Outcome(shape, dtype))
    found = dict(zip(targets, map(outcomes.__getitem__, group.tolist())))
    placing = (*matches.rules, *matches.sourceless)
    if len(found) == len(targets) and all(rule.into is None for rule in placing):
        return found

    found, fusions = {}, Fusions()
    for row, target, number in zip(source.tolist(), targets, group.tolist()):
        own, rule = outcomes[number], matches.rules[groups[number][1]]
        if rule.into is not None:
            fusions.add(target, rule, own.shape)
        other = found.setdefault(target, own)
        if other.dtype is not own.dtype:
            cause = f"the sources of '{target}' are {other.dtype.name} and {own.dtype.name}"
            raise CheckpointError(cause, catalog.path, catalog.listing[row])
        if other.shape != own.shape:
            found[target] = Outcome(tuple(map(max, own.shape, other.shape)), own.dtype)
    for name, own in found.items():
        found[name] = own._replace(shape=fusions.full_shape(name, own.shape))
    for name, rules in matches.region_fills(list(found)).items():
        found[name] = found[name]._replace(shape=_with_room_for(rules, found[name].shape))
    return found


def _with_room_for(fills: Sequence[Rule], shape: Shape) -> Shape:
    for rule in fills:
        with contextlib.suppress(ValueError):  # the assignment reports a region that cannot fit
            bounds = regions.stated_bounds(rule.into, len(shape))
            if len(bounds) == len(shape):
                shape = tuple(max(size, stop) for size, (_, stop) in zip(shape, bounds))
    return shape


def _shape_after(kind: Kind, rule: Rule) -> Shape:
    shape = cut_of(kind.shape, rule).shape
    if rule.resize or rule.reshape is True:
        cause = "resize=True and reshape=True need a destination to take the shape from"
        advice = "" if rule.resize else f"; give reshape the sizes that {list(shape)} is to have"
        raise ValueError(cause + advice)
    shape = reshaped(shape, rule, ())
    if rule.vocab is not None and -len(shape) <= rule.vocab.axis < len(shape):
        axis = rule.vocab.axis % len(shape)
        return (*shape[:axis], rule.vocab.new_rows, *shape[axis + 1 :])
    return regions.smallest_shape(rule.into, shape)
