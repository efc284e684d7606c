"""Says why a shape does not fit, and offers a remedy only where following it is safe."""

from collections.abc import Iterator

from ..core.dtypes import DType, NumpyDType, is_float
from ..core.errors import MismatchError
from ..core.geometry import Shape

# Shapes cannot tell these from a plain dense layer.
_REORDERED = (
    ", but that alone is wrong for a dense layer after a flatten, which also needs unflatten, and "
    "for a recurrent layer whose gates are in another order (see docs/porting.md)"
)


def misfit(shape: Shape, room: Shape, advise: bool = True) -> str:
    advice = _advice(shape, room) if advise else ""
    return f"shape {list(shape)} does not fit the destination's {list(room)}{advice}"


def _advice(shape: Shape, room: Shape) -> str:
    sizes, wanted = ([size for size in each if size != 1] for each in (shape, room))
    if sorted(sizes) != sorted(wanted):
        return _for_other_sizes(shape, room)
    # Axes of one size can be swapped without a change of shape, but not without one of meaning.
    if len(set(sizes)) < len(sizes):
        layouts = "".join(f"; {layout}" for layout in _layouts(shape, room))
        return f"; axes of equal size fit in several orders, and only one is right{layouts}"
    if len(shape) == len(room):
        axes = list(range(len(shape)))
        permute = [axes.pop([shape[axis] for axis in axes].index(size)) for size in room]
        caveat = _REORDERED if len(shape) == 2 else ""
        return f"; it matches if transposed, as with permute={permute}{caveat}"
    if sizes == wanted:
        return f"; it matches with reshape={list(room)}"
    return "; its axes are in another order, so it needs permute as well as reshape"


def _layouts(shape: Shape, room: Shape) -> Iterator[str]:
    """Name the usual changes of a convolution's layout that would fit."""
    rank = len(shape)
    if rank != len(room) or not 3 <= rank <= 5:
        return
    space = ", ".join(["depth", "height", "width"][5 - rank :])
    last, first = f"[{space}, in, out]", f"[out, in, {space}]"
    orders = {
        f"TensorFlow's {last} to PyTorch's {first}": [rank - 1, rank - 2, *range(rank - 2)],
        f"PyTorch's {first} to TensorFlow's {last}": [*range(2, rank), 1, 0],
    }
    if shape[-1] == 1:
        depthwise = f"a depthwise [{space}, channels, 1] to [channels, 1, {space}]"
        orders[depthwise] = [rank - 2, rank - 1, *range(rank - 2)]
    for change, order in orders.items():
        if tuple(shape[axis] for axis in order) == room:
            yield f"from {change} is permute={order}"


def _for_other_sizes(shape: Shape, room: Shape) -> str:
    differing = [axis for axis, (size, other) in enumerate(zip(shape, room)) if size != other]
    if len(shape) != len(room) or len(differing) != 1:
        return ""
    (axis,) = differing
    if {shape[axis], room[axis]} & {*shape[:axis], *shape[axis + 1 :]}:
        return ""  # the axes may also have changed places
    return (
        f"; along axis {axis}, use vocab if it lists tokens, region or into if parts are fused, "
        "and resize only if every index keeps its meaning"
    )


def check_dtype(stored: DType, dtype: NumpyDType) -> None:
    if stored.numpy != dtype and not (is_float(stored.numpy) and is_float(dtype)):
        is_quantised = stored.name.startswith("float8") and is_float(dtype)
        hint = "; a rule with its scale dequantises it" if is_quantised else ""
        raise MismatchError(f"{stored.name} is not cast to the destination's {dtype}{hint}")
