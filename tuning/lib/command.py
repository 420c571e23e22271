"""Arguments, output and errors that the tools have in common."""

import argparse
import json
import math
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

Figures = Iterator[tuple[str, float]]


class Failure(Exception):
    """Ends the tool with this message and no traceback."""


def run(main: Callable[[], None]) -> None:
    # SIGTERM raises KeyboardInterrupt, so that it too stops the brokers and removes their folders.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--binary", default="shardmq", metavar="PATH", help="the shardmq to run (default: from PATH)")
    made.add_argument("--json", action="store_true", help="print the figures as JSON")
    return made


def find_binary(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise Failure(f"cannot find the program {name}\nhelp: pass --binary target/release/shardmq")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(count, text.split(","))))


def seconds(text: str) -> float:
    if not 0.001 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.001")
    return float(text)


def names_among(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def split_cpus() -> tuple[list[int], list[int]]:
    """The CPUs for a broker, and the last one for a load. They overlap only when there is no other."""
    cpus = sorted(os.sched_getaffinity(0))
    return cpus[:-1] or cpus, cpus[-1:]


def print_figures(figures: Figures, as_json: bool) -> None:
    if as_json:
        print(json.dumps(dict(figures)))
        return
    print(markdown_table(["Measure", "Figure"], []), flush=True)
    for name, value in figures:
        print(markdown_row([name, f"{value:,.{2 if value < 100 else 0}f}"]), flush=True)


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is names, and the others are numbers."""
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)], *rows]
    return "\n".join(map(markdown_row, lines))


def markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
