"""Made data.tar.gz, with a shardmq that wrote format version 3. Its segments are hard links to each other.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/3/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from server import Server
from storage import PERSISTENT, StoringBroker

with tempfile.TemporaryDirectory() as folder:
    broker = StoringBroker(Server(Path(folder), shards=1).start())
    for name in "abc":
        broker.queue(name=name, bind="amq.fanout")
    for letter in b"x", b"y":
        broker.publish("amq.fanout", "", letter * (256 << 10), delivery_mode=PERSISTENT)
    broker.restart()
    broker.until(lambda: len(broker.folder.files("segments/*.segment")) == 6)
    broker.get("c")
    broker.end()
    archive = Path(__file__).parent / "data.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
