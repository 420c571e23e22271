"""Opens the data folders of earlier releases. Never make one again: a change that needs that has broken users' data."""

import json
import tarfile

from accounts import Logins, take
from management import Api
from server import REPOSITORY

FORMATS = REPOSITORY / "tests/formats"


def start_on(version, new_server):
    server = new_server(shards=3)
    with tarfile.open(FORMATS / version / "data.tar.gz") as archive:
        archive.extractall(server.data_dir, filter="data")
    return server.start()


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
