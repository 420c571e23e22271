"""Made data.tar.gz, with a shardmq that wrote format version 5 and ran on its own.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/5/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from features import QUORUM, reject
from management import Api
from preloading import WallClock
from server import Server
from storage import StoringBroker

DECADE_S = 10 * 365 * 86_400

with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
    # The messages must be old by the clock of any machine that opens them.
    clock = WallClock(Path(scratch), -DECADE_S)
    broker = StoringBroker(Server(Path(folder), shards=2, env=clock.env).start())
    api, queue = Api(broker.server.http_url), broker.queue(QUORUM, name="jobs")
    broker.store([queue], [b"parked"])
    for _ in range(21):
        reject(broker, queue, requeue=True)
    broker.store([queue], [b"%d" % n for n in range(1000)])
    api.put("policies/%2F/ttl", {"pattern": "^jobs$", "definition": {"message-ttl": 1}})
    api.post("vhosts/%2F/deletion/protection", {})
    broker.hold(queue, 2)
    broker.store([queue], [b"expires"])
    broker.end("kill")
    archive = Path(__file__).parent / "data.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
