"""A line chart of the rate and the CPU time against the number of shards, as SVG."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from . import svg
from .load import Result

WIDTH, HEIGHT = 880, 420
PLOT_WIDTH, PLOT_HEIGHT, TOP = 340, 260, 70
BOTTOM = TOP + PLOT_HEIGHT
TICK_LABEL_WIDTH = 16
MEASURED, IDEAL, GRID = svg.COLOURS[0], svg.COLOURS[2], "#e3e6e9"
SOLID, DASHED = 'stroke-width="2"', 'stroke-width="1.5" stroke-dasharray="5 4"'


@dataclass
class Panel:
    title: str
    #: Both are figures by shard count.
    measured: dict[int, float]
    ideal: dict[int, float]


def draw(title: str, results: dict[int, Result], cpu_count: int, load_bound: Collection[int]) -> str:
    """The ideal is the cost of a message at the lowest count, on every CPU that the shards had."""
    lowest = min(results)
    rate_per_cpu = results[lowest].per_second / min(lowest, cpu_count)
    # The ideal rate stops rising where the CPUs run out, which may be between two of the counts.
    corners = sorted({*results, min(max(cpu_count, lowest), max(results))})
    rates = Panel(
        "Messages per second",
        {count: result.per_second for count, result in results.items()},
        {count: rate_per_cpu * min(count, cpu_count) for count in corners},
    )
    costs = Panel(
        "Broker's CPU per message (ns)",
        {count: result.broker_cpu_ns for count, result in results.items()},
        dict.fromkeys(results, results[lowest].broker_cpu_ns),
    )
    parts = [svg.text(10, 22, title), *plot(70, rates, load_bound), *plot(510, costs, load_bound)]
    y = HEIGHT - 20
    parts += [svg.dot(76, y, MEASURED), svg.text(88, y + 4, "Measured")]
    parts += [svg.line([(180, y), (208, y)], IDEAL, DASHED), svg.text(215, y + 4, "Ideal for the CPUs in use")]
    if load_bound:
        parts += [svg.dot(406, y, MEASURED, True), svg.text(418, y + 4, "The load generator was saturated")]
    return svg.document(WIDTH, HEIGHT, parts)


def plot(left: int, panel: Panel, load_bound: Collection[int]) -> Iterator[str]:
    ticks = round_ticks(max(*panel.measured.values(), *panel.ideal.values(), 10))

    def place(count: int, figure: float) -> svg.Point:
        return left + PLOT_WIDTH * count / max(panel.measured), BOTTOM - PLOT_HEIGHT * figure / ticks[-1]

    yield svg.text(left, TOP - 16, panel.title, svg.BOLD)
    for tick in ticks:
        _, y = place(0, tick)
        yield svg.line([(left, y), (left + PLOT_WIDTH, y)], GRID if tick else IDEAL)
        yield svg.text(left - 8, y + 4, f"{tick / 1e6:g}M" if ticks[-1] >= 1e6 and tick else f"{tick:,}", svg.RIGHT)
    labelled_x = -math.inf
    for count in panel.measured:
        x, _ = place(count, 0)
        yield svg.line([(x, BOTTOM), (x, BOTTOM + 4)], IDEAL)
        if x - labelled_x >= TICK_LABEL_WIDTH:
            labelled_x = x
            yield svg.text(x, BOTTOM + 18, str(count), svg.CENTRED)
    yield svg.text(left + PLOT_WIDTH / 2, BOTTOM + 38, "Shards", svg.CENTRED)
    yield svg.line((place(*point) for point in panel.ideal.items()), IDEAL, DASHED)
    yield svg.line((place(*point) for point in panel.measured.items()), MEASURED, SOLID)
    for count, figure in panel.measured.items():
        yield svg.dot(*place(count, figure), MEASURED, is_hollow=count in load_bound)


def round_ticks(highest: float) -> range:
    """Goes from 0 to `highest` or just above, in at most six steps of 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= highest)
    return range(0, math.ceil(highest) + step, step)
