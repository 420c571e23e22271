"""Builds the small C libraries with which a case changes what a broker sees of its machine."""

import subprocess
from pathlib import Path


def preload(name, folder):
    """Compiles `name`.c into the folder; gives the environment that loads it."""
    library = folder / f"{name}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name(f"{name}.c")], check=True)
    return {"LD_PRELOAD": str(library)}
