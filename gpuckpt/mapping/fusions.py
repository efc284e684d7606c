"""The shapes of fused tensors that have no destination to take a shape from."""

from ..core import regions
from ..core.geometry import Shape
from .rules import Rule


class Fusions:
    """A fused tensor is as large as its parts reach, so without its last part it would look whole.

    Rules that fill one tensor together therefore keep room for each other in all their tensors.
    """

    def __init__(self) -> None:
        self._rules: dict[str, set[Rule]] = {}
        self._reach: dict[Rule, Shape] = {}
        self._shapes: dict[tuple[frozenset[Rule], Shape], Shape] = {}
        self._kinds: set[frozenset[Rule]] = set()

    def add(self, target: str, rule: Rule, reach: Shape) -> None:
        """Note a part that `rule` puts into a target, which needs at least the shape `reach`."""
        self._rules.setdefault(target, set()).add(rule)
        self._reach.setdefault(rule, reach)

    def full_shape(self, target: str, shape: Shape) -> Shape:
        """Once all parts are added, extend a target's shape over any that it lacks."""
        if target not in self._rules:
            return shape
        own = frozenset(self._rules[target])
        if (own, shape) not in self._shapes:
            self._shapes[own, shape] = self._extended(own, shape)
        return self._shapes[own, shape]

    def _extended(self, own: frozenset[Rule], shape: Shape) -> Shape:
        self._kinds = self._kinds or set(map(frozenset, self._rules.values()))
        lacking = {rule for kind in self._kinds if kind & own for rule in kind - own}
        sizes = list(shape)
        for rule in lacking:
            reach = self._reach[rule]
            if len(reach) != len(shape):
                continue
            for axis, (start, _) in enumerate(regions.stated_bounds(rule.into, len(shape))):
                if start >= shape[axis]:
                    sizes[axis] = max(sizes[axis], reach[axis])
        return tuple(sizes)
