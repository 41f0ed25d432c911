"""Line charts as inline SVG, which needs no script and no network."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Points = Sequence[Sequence[Any]]

_WIDTH, _HEIGHT = 420, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 10, 38
_MOST_MARKED_POINTS = 40


def line_chart(title: str, x_label: str, series: Mapping[str, Points]) -> str:
    """A figure of up to two named series of (x, y); nothing if no y is a finite number."""
    finite = [(x, y) for points in series.values() for x, y in points if _is_plottable(y)]
    if not finite:
        return ""
    xs, ys = zip(*finite, strict=True)
    x_low, x_high = (min(xs), max(xs)) if min(xs) < max(xs) else (xs[0] - 1, xs[0] + 1)
    y_ticks = _ticks(min(ys), max(ys))

    def across(x: float) -> float:
        return _LEFT + (x - x_low) / (x_high - x_low) * (_WIDTH - _LEFT - _RIGHT)

    def down(y: float) -> float:
        return _TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (_HEIGHT - _TOP - _BOTTOM)

    parts = [
        f'<path class="grid" d="M{_LEFT} {down(y):.1f}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{down(y) + 4:.1f}" text-anchor="end">{y:.4g}</text>'
        for y in y_ticks
    ]
    parts += [
        f'<text x="{across(x):.1f}" y="{_HEIGHT - 22}" text-anchor="middle">{x:,.0f}</text>'
        for x in _ticks(x_low, x_high, smallest_step=1)
        if x_low <= x <= x_high
    ]
    middle = (_LEFT + _WIDTH - _RIGHT) / 2
    parts.append(f'<text x="{middle}" y="{_HEIGHT - 4}" text-anchor="middle">{x_label}</text>')
    legend = []
    for number, (name, points) in enumerate(series.items()):
        for stretch in _stretches(points):
            path = " ".join(f"{across(x):.1f},{down(y):.1f}" for x, y in stretch)
            parts.append(f'<polyline class="series{number}" points="{path}"/>')
            parts += [
                f'<circle class="series{number}" cx="{across(x):.1f}" cy="{down(y):.1f}" r="2.5">'
                f"<title>{x_label} {x:,.0f}: {y:.4g}</title></circle>"
                for x, y in stretch
                if len(points) <= _MOST_MARKED_POINTS or len(stretch) == 1
            ]
        if points:
            last = f"{points[-1][1]:.4g}" if isinstance(points[-1][1], int | float) else ""
            legend.append(f'<span class="key series{number}">{html.escape(name)} {last}</span>')
    return (
        f"<figure><figcaption><b>{html.escape(title)}</b>{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _is_plottable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _stretches(points: Points) -> Iterator[list[Sequence[Any]]]:
    """A value that is missing or not finite breaks the line."""
    stretch: list[Sequence[Any]] = []
    for point in [*points, (0, None)]:
        if _is_plottable(point[1]):
            stretch.append(point)
        elif stretch:
            yield stretch
            stretch = []


def _ticks(low: float, high: float, smallest_step: float = 0) -> list[float]:
    """Round numbers, the first at or below `low` and the last at or above `high`."""
    if high - low <= max(1e-3 * abs(high), 1e-30):
        margin = abs(high) / 100 if abs(high) > 1e-30 else 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(m * power for m in (1, 2, 5, 10, 20) if m * power >= rough), smallest_step)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
