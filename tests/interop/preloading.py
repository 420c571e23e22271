"""Builds the small C libraries with which a case changes what a broker sees of its machine."""

import struct
import subprocess
from pathlib import Path


def preload(name, folder):
    """Compiles `name`.c into the folder; gives the environment that loads it."""
    library = folder / f"{name}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name(f"{name}.c")], check=True)
    return {"LD_PRELOAD": str(library)}


class WallClock:
    """That of a process which has `env`."""

    def __init__(self, folder, offset):
        self.file = folder / "offset"
        self.file.touch()
        self.env = {**preload("wall_clock", folder), "WALL_CLOCK_OFFSET": str(self.file)}
        self.set(offset)

    def set(self, offset):
        with self.file.open("r+b") as file:
            file.write(struct.pack("q", offset))
