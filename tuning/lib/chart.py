"""A bar chart of rates, as SVG."""

from html import escape

COLOURS = "#0b7285", "#e8890c", "#868e96", "#7048e8", "#c2255c"
LABELS_WIDTH, BARS_WIDTH, WIDTH = 120, 520, 740
BAR_HEIGHT, GAP, TOP = 15, 12, 60


def rates(workloads: dict[str, dict[str, float]]) -> str:
    """Takes each broker's rate by workload. Each workload has its own scale, as they differ a thousandfold."""
    parts = [text(10, 20, "Messages a second. Each workload has its own scale.", 'font-weight="bold"')]
    for index, broker in enumerate(next(iter(workloads.values()))):
        x = LABELS_WIDTH + 150 * index
        parts += [bar(x, 32, 12, index), text(x + 18, 43, broker)]
    y = TOP
    for workload, brokers in workloads.items():
        parts.append(text(10, y + 11, workload))
        for index, rate in enumerate(brokers.values()):
            width = BARS_WIDTH * rate / max(1, *brokers.values())
            parts += [bar(LABELS_WIDTH, y, width, index), text(LABELS_WIDTH + width + 5, y + 11, f"{rate:,.0f}")]
            y += BAR_HEIGHT
        y += GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def bar(x: float, y: float, width: float, index: int) -> str:
    return (
        f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT - 2}" fill="{COLOURS[index % len(COLOURS)]}"/>'
    )


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
