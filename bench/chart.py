"""Draws speed-ups as a bar chart in SVG."""

from html import escape

_ROW, _LABELS, _BARS = 26, 270, 380


def draw(speedups: dict[str, tuple[float, str]], caption: str) -> str:
    """`speedups` gives the ratio and the peer's name for each label."""
    scale = _BARS / max(1, *(ratio for ratio, _ in speedups.values()))
    width, bottom = _LABELS + _BARS + 170, 44 + _ROW * len(speedups)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Times the speed of the fastest peer</text>',
    ]
    for row, (label, (ratio, peer)) in enumerate(speedups.items()):
        y, length = 40 + row * _ROW, ratio * scale
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.0f}" height="19" fill="#2f81b7"/>',
            f'<text x="{_LABELS + length + 6:.0f}" y="{y + 14}">{ratio:.1f}x {escape(peer)}</text>',
        ]
    level = f"{_LABELS + scale:.0f}"
    parts += [
        f'<path d="M{level} 34V{bottom}" stroke="#24292f" stroke-dasharray="3"/>',
        f'<text x="12" y="{bottom + 20}" font-size="11">{escape(caption)}</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)
