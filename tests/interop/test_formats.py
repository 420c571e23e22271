"""Opens the data folders of earlier releases. Never make one again: a change that needs that has broken users' data."""

import json
import tarfile

import pytest

from accounts import Logins, take
from client import Broker
from management import Api
from server import REPOSITORY
from storage import StoringBroker, bulky

FORMATS = REPOSITORY / "tests/formats"


def unpack(version, folder):
    with tarfile.open(FORMATS / version / "data.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def start_on(version, new_server, *flags):
    server = new_server(shards=3, flags=flags)
    unpack(version, server.data_dir)
    return server.start()


def check_version_4(broker):
    broker.publish("amq.fanout", "", b"new")
    for queue in "classic", "quorum":
        (method, properties, body), *rest = broker.messages(queue)
        assert [body, *(body for _, _, body in rest)] == [*bulky(20)[1:], b"in the journal", b"new"]
        assert method.redelivered
        assert properties.headers == ({"x-delivery-count": 1} if queue == "quorum" else None)


def test_version_5_opens_whole(new_server):
    broker = StoringBroker(start_on("5", new_server))
    api = Api(broker.server.http_url)
    bodies, marks = zip(*broker.marked("jobs"), strict=True)
    assert list(bodies) == [b"%d" % n for n in range(1000)]
    assert 2 <= marks.count(True) == marks.index(False) < 100
    assert [row["payload"] for row in api.get("queues/%2F/jobs/messages", parked="true")] == ["parked"]
    assert api.get("vhosts/%2F")["protected_from_deletion"]
    broker.disconnect()


def test_version_4_keeps_its_times_to_live_and_has_all_marked_after_a_crash(new_server, tmp_path, ending):
    shorter = {"vhost": "/", "name": "ttl", "pattern": "^(expiring|lasting)", "definition": {"message-ttl": 1}}
    definitions = tmp_path / "definitions.json"
    definitions.write_text(json.dumps({"policies": [shorter]}))
    broker = StoringBroker(start_on("4-ttl", new_server, "--definitions", definitions))
    broker.until(lambda: broker.ready("dead") == 2)
    broker.restart(ending, shards=1)
    assert set(broker.bodies("dead")) == {b"expiring-classic", b"expiring-quorum"}
    for queue in "lasting-classic", "lasting-quorum":
        assert broker.marked(queue) == [(queue.encode(), True)]
    broker.disconnect()


def test_version_4_opens_whole(new_server):
    broker = Broker(start_on("4", new_server).url)
    check_version_4(broker)
    broker.disconnect()


@pytest.mark.parametrize("ids", [(1, 2, 3), (2, 3)], ids=["all", "one-whole-and-one-stale"])
def test_version_4_of_a_cluster_opens_whole(new_cluster, ids):
    cluster = new_cluster(shards=[3, 2, 1])
    unpack("4-cluster", cluster.folder)
    broker = cluster.start(*ids).broker(3)
    check_version_4(broker)
    with Logins(cluster[3].url) as logins:
        logins.channel("app", "/").queue_declare("capped", durable=True)
    broker.fill(["capped"], 2)
    assert broker.bodies("capped") == [b"1"]
    assert [path for node in cluster for path in node.folder.files("damaged/**/*")] == []


def test_version_3_opens_whole(new_server):
    with Logins(start_on("3", new_server).url) as logins:
        bodies, channel = [letter * (256 << 10) for letter in (b"x", b"y")], logins.channel("guest", "/")
        assert [take(channel, queue) for queue in "abc"] == [bodies, bodies, bodies[1:]]


def test_version_2_opens_whole(new_server):
    server = start_on("2", new_server)
    exported = Api(server.http_url).get("definitions")
    for name, entries in json.loads((FORMATS / "2/definitions.json").read_text()).items():
        assert not isinstance(entries, list) or exported[name] == entries
    with Logins(server.url) as logins:
        assert take(logins.channel("guest", "analytics/eu"), "dead-letters") == [b"stored"]
        logins.expect_closed_vhost("added", "shop")


def test_version_1_takes_policies_and_is_marked_so_that_its_release_refuses_it(new_server):
    server = start_on("1", new_server)
    assert (server.data_dir / "format").read_text() != "shardmq data format 1\n"
    Api(server.http_url).put("policies/%2F/cap", {"pattern": "^backlog$", "definition": {"max-length": 2}})
    with Logins(server.restart().url) as logins:
        assert [body[:4] for body in take(logins.channel("guest", "/"), "backlog")] == [b"0046", b"0047"]
