"""What only one node has is never given up in favour of the others."""

import shutil

import pytest

from features import QUORUM
from management import Api
from storage import flip_byte

BODIES = [b"one", b"two"]


def flip_catalog_byte(node):
    flip_byte(*node.folder.find("cluster/*", b"jobs"))


def remove_catalog(node):
    shutil.rmtree(node.data_dir / "cluster")


@pytest.mark.parametrize("harm", [flip_catalog_byte, remove_catalog])
def test_a_quorum_queue_with_one_replica_outlives_its_nodes_catalog(cluster, harm):
    node, broker = cluster[2], cluster.broker(2)
    arguments = {**QUORUM, "x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"}
    broker.store([broker.queue(arguments, name="jobs")], BODIES)
    cluster.stop(2)
    harm(node)
    before = node.folder.contents()
    node.check_refusal_to_start("--repair")
    assert node.folder.contents() == before

    status, report = node.folder.check("--repair")
    assert status == 0, report
    node.id = None
    [saved] = Api(node.start().http_url).get("queues")
    cluster.broker(2).expect_bodies(saved["name"], BODIES)


def test_a_changed_guest_password_is_data_that_the_cluster_begins_with(new_cluster):
    cluster = new_cluster()
    cluster[3].id = None
    Api(cluster[3].start().http_url).put("users/guest", {"password": "changed", "tags": "administrator"})
    cluster.stop(3)
    cluster[3].id = 3
    cluster.start()
    assert Api(cluster[1].http_url, login=("guest", "changed")).status("GET", "overview") == 200
    assert Api(cluster[1].http_url).status("GET", "overview") == 401
