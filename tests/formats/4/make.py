"""Made data.tar.gz, with a shardmq that wrote format version 4 and ran on its own.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/4/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from features import QUORUM, reject
from server import Server
from storage import StoringBroker, bulky

with tempfile.TemporaryDirectory() as folder:
    broker = StoringBroker(Server(Path(folder), shards=2).start())
    queues = [broker.queue(kind, name=name, bind="amq.fanout") for name, kind in (("classic", {}), ("quorum", QUORUM))]
    broker.store(queues, bulky(20))
    broker.restart()
    broker.until(lambda: len({path.name.split("-")[0] for path in broker.folder.files("segments/*.segment")}) == 2)
    for queue in queues:
        broker.get(queue)
        reject(broker, queue, requeue=True)
    broker.store(queues, [b"in the journal"])
    broker.end()
    archive = Path(__file__).parent / "data.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
