"""Made data.tar.gz, with a shardmq that wrote format version 4, and stored neither windows nor times to live.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/4-ttl/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from features import QUORUM, dead_letter_to
from management import Api
from preloading import WallClock
from server import Server
from storage import StoringBroker

DECADE_S = 10 * 365 * 86_400

with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
    # The messages must be old by the clock of any machine that opens them.
    clock = WallClock(Path(scratch), -DECADE_S)
    broker = StoringBroker(Server(Path(folder), shards=2, env=clock.env).start())
    dead = broker.queue(name="dead")
    kinds = ("classic", {}), ("quorum", QUORUM)
    queues = [
        broker.queue({**kind, **dead_letter_to(dead)}, name=f"{fate}-{name}")
        for fate in ("expiring", "lasting")
        for name, kind in kinds
    ]
    Api(broker.server.http_url).put("policies/%2F/ttl", {"pattern": "^expiring", "definition": {"message-ttl": 10_000}})
    for queue in queues:
        broker.store([queue], [queue.encode()])
    broker.end("kill")
    archive = Path(__file__).parent / "data.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
