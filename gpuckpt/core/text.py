"""Sizes, counts and tables as people read them."""

from collections.abc import Collection, Sequence

from .errors import printable


def size_text(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        size /= 1000
        if size < 999.95:
            break
    return f"{size:,.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> str:
    """Align cells in columns; those numbered in `right` to the right. The text is escaped."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    # One very long name should not push every row off the screen.
    widths = [min(100, max(map(len, column))) for column in zip(*cells)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    )
