"""Draws panels of curves over training steps, side by side, as one SVG."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT = 380, 250  # of a panel
LEFT, RIGHT, TOP, BOTTOM = 45, 360, 35, 210  # of its plot


@dataclass
class Curve:
    """Values from step 1. With a label it is drawn boldly, and without one faintly."""

    values: list[float]
    colour: str
    label: str = ""


@dataclass
class Panel:
    title: str
    curves: list[Curve]
    low: float
    high: float


def text(x: float, y: float, content: str, anchor: str, colour: str = "#24292f") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(content)}</text>'


def elements(panel: Panel) -> Iterator[str]:
    steps = max(len(curve.values) for curve in panel.curves)

    def x(step: int) -> float:
        return LEFT + (RIGHT - LEFT) * (step - 1) / max(steps - 1, 1)

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (value - panel.low) / (panel.high - panel.low)

    yield text(LEFT, TOP - 14, panel.title, "start")
    for value in (panel.low + (panel.high - panel.low) * i / 4 for i in range(5)):
        yield f'<path d="M{LEFT} {y(value):.0f}H{RIGHT}" stroke="#d8dee4"/>'
        yield text(LEFT - 6, y(value) + 4, f"{value:g}", "end")
    for step in (1, *range(5, steps + 1, 5)):
        yield text(x(step), BOTTOM + 16, str(step), "middle")
    yield text((LEFT + RIGHT) / 2, BOTTOM + 32, "step", "middle")

    for curve in panel.curves:
        points = " ".join(f"{x(i):.0f},{y(v):.0f}" for i, v in enumerate(curve.values, 1))
        style = 'stroke-width="2.5"' if curve.label else 'opacity="0.3"'
        yield f'<polyline points="{points}" fill="none" stroke="{curve.colour}" {style}/>'
    for line, curve in enumerate(curve for curve in reversed(panel.curves) if curve.label):
        yield text(RIGHT - 4, BOTTOM - 8 - 16 * line, curve.label, "end", curve.colour)


def draw(panels: list[Panel]) -> str:
    size = f'width="{WIDTH * len(panels)}" height="{HEIGHT}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    for index, panel in enumerate(panels):
        lines += [f'<g transform="translate({WIDTH * index})">', *elements(panel), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
