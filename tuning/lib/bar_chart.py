"""A bar chart of several brokers' rates and CPU times, as SVG."""

from collections.abc import Iterator

from . import svg
from .load import Result

LABELS_WIDTH, FIGURES_WIDTH, WIDTH = 120, 85, 860
BAR_HEIGHT, GAP, TOP = 14, 10, 62
STRIPE = "#f4f6f8"


def draw(workloads: dict[str, dict[str, Result]]) -> str:
    """Takes each broker's result by workload. Each workload has its own scale, as they differ a thousandfold."""
    brokers = list(next(iter(workloads.values())))
    has_cpu = any(result.broker_cpu_ns for results in workloads.values() for result in results.values())
    panel_width = (WIDTH - LABELS_WIDTH) // (2 if has_cpu else 1)
    parts = [svg.text(LABELS_WIDTH, TOP - 12, "Rate per second (longer is better)", svg.BOLD)]
    if has_cpu:
        title = "Broker's CPU for each, in ns (shorter is better)"
        parts.append(svg.text(LABELS_WIDTH + panel_width, TOP - 12, title, svg.BOLD))
    for index, broker in enumerate(brokers):
        x = LABELS_WIDTH + min(170, (WIDTH - LABELS_WIDTH) // len(brokers)) * index
        parts += [bar(x, 12, 12, index), svg.text(x + 18, 22, broker)]
    row_height = BAR_HEIGHT * len(brokers) + GAP
    for row, (workload, results) in enumerate(workloads.items()):
        y = TOP + row * row_height
        if row % 2 == 0:
            parts.append(svg.rectangle(0, y - GAP // 2 - 1, WIDTH, row_height, STRIPE))
        parts.append(svg.text(10, y + 10, workload))
        parts += bars(LABELS_WIDTH, y, panel_width, [result.per_second for result in results.values()])
        parts += bars(LABELS_WIDTH + panel_width, y, panel_width, [it.broker_cpu_ns for it in results.values()])
    bottom = TOP + len(workloads) * row_height
    parts.append(svg.text(LABELS_WIDTH, bottom + 14, "Each workload has its own scale."))
    return svg.document(WIDTH, bottom + 24, parts)


def bars(x: int, top: int, panel_width: int, figures: list[float]) -> Iterator[str]:
    for index, figure in enumerate(figures):
        if figure:
            y, width = top + index * BAR_HEIGHT, max(1, (panel_width - FIGURES_WIDTH) * figure / max(figures))
            yield from (bar(x, y, width, index), svg.text(x + width + 5, y + 10, f"{figure:,.0f}"))


def bar(x: float, y: float, width: float, index: int) -> str:
    return svg.rectangle(x, y, width, BAR_HEIGHT - 2, svg.COLOURS[index % len(svg.COLOURS)])
