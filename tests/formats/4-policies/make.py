"""Made data.tar.gz, with a shardmq that wrote format version 4 and applied a policy to queues of every type.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/4-policies/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from server import Server

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    Server(Path(folder), flags=["--definitions", HERE / "definitions.json"]).start().stop()
    options = "--owner=0", "--group=0", "--numeric-owner"
    subprocess.run(["tar", *options, "-czf", HERE / "data.tar.gz", "-C", folder, "."], check=True)
