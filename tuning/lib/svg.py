"""The elements that the charts are drawn with."""

from collections.abc import Iterable
from html import escape

COLOURS = "#0b7285", "#e8890c", "#868e96", "#7048e8", "#c2255c"
BOLD, CENTRED, RIGHT = 'font-weight="bold"', 'text-anchor="middle"', 'text-anchor="end"'

Point = tuple[float, float]


def document(width: int, height: int, elements: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, rectangle(0, 0, width, height, "white"), *elements, "</svg>\n"])


def rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def line(points: Iterable[Point], colour: str, attributes: str = "") -> str:
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{corners}" fill="none" stroke="{colour}" {attributes}/>'


def dot(x: float, y: float, colour: str, is_hollow: bool = False) -> str:
    fill = "white" if is_hollow else colour
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{fill}" stroke="{colour}" stroke-width="2"/>'


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'
