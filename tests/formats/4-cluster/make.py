"""Made data.tar.gz, with three nodes that wrote format version 4. Node 3 stopped early, and the others were killed.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/4-cluster/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from accounts import user
from cluster import LOCAL, Cluster
from features import QUORUM, reject
from management import EVERYTHING, Api
from storage import bulky

with tempfile.TemporaryDirectory() as folder:
    cluster = Cluster(Path(folder)).start()
    kinds = ("classic", LOCAL), ("quorum", {**QUORUM, **LOCAL})
    broker = cluster.broker(2)
    queues = [broker.queue(kind, name=name, bind="amq.fanout") for name, kind in kinds]
    broker.store(queues, bulky(20))
    cluster.wait_until_replicated("quorum")
    broker = cluster.restart().broker(1)
    broker.until(lambda: all(node.folder.files("segments/*.segment") for node in cluster))
    cluster.stop(3)

    api = Api(cluster[1].http_url)
    api.put("users/app", user("app"))
    api.put("permissions/%2F/app", EVERYTHING)
    api.put("policies/%2F/cap", {"pattern": "^capped$", "definition": {"max-length": 1}})
    for queue in queues:
        broker.get(queue)
        reject(broker, queue, requeue=True)
        broker.publish("", queue, b"in the journal", delivery_mode=2)
    cluster.kill(1, 2)
    cluster.finish()
    archive, names = Path(__file__).parent / "data.tar.gz", [node.data_dir.name for node in cluster]
    options = "--owner=0", "--group=0", "--numeric-owner"
    subprocess.run(["tar", *options, "-czf", archive, "-C", folder, *names], check=True)
