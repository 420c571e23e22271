"""Small backlogs share pack files, which are as safe as a queue's own segments."""

import re

import pytest
from pika import spec

from storage import LITTLE_MEMORY, TIDYING_S, bulky, flip_byte

pytestmark = pytest.mark.time_limit(2 * TIDYING_S + 10)

QUEUES = [f"small-{n}" for n in range(300)]
BODIES = bulky(len(QUEUES), 20 << 10)  # 6 MiB, which is more than the shard may keep in memory
PACKS = "segments/*.pack"


@pytest.fixture
def packed(new_broker):
    """A running broker whose queues have one body each, some of them only in packs."""
    broker = new_broker(*LITTLE_MEMORY, shards=1)
    wire = broker.confirming_wire()
    for queue, body in zip(QUEUES, BODIES, strict=True):
        wire.publish("", broker.queue(name=queue), body, delivery_mode=2)
    wire.flush()
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(len(QUEUES)))
    broker.until(lambda: broker.folder.files(PACKS), TIDYING_S)
    broker.end()
    first_journals = set(broker.folder.files("journal/*"))
    broker.start()
    broker.until(lambda: not first_journals & set(broker.folder.files("journal/*")), TIDYING_S)
    return broker


def take_all(broker, queues):
    return [body for queue in queues for body, _ in broker.marked(queue)]


def test_packs_survive_other_shard_counts_and_go_with_their_last_message(packed, ending):
    assert len(packed.folder.files("segments/*")) < len(QUEUES) / 10
    packed.restart(ending, shards=3)
    assert take_all(packed, QUEUES[::2]) == BODIES[::2]
    packed.end()
    assert packed.folder.check()[0] == 0
    packed.start(shards=2)
    assert take_all(packed, QUEUES) == BODIES[1::2]
    packed.until(lambda: not packed.folder.files("segments/*"), TIDYING_S)


def test_repair_of_a_pack_loses_only_the_damaged_message(packed):
    packed.end()
    journals = b"".join(path.read_bytes() for path in packed.folder.files("journal/*"))
    packs = b"".join(path.read_bytes() for path in packed.folder.files(PACKS))
    lost = next(n for n, body in enumerate(BODIES) if body[:8] in packs and body[:8] not in journals)
    path, at = packed.folder.find(PACKS, BODIES[lost])
    flip_byte(path, at + 1000)
    packed.server.check_refusal_to_start(path.name, "--repair")
    status, report = packed.folder.check("--repair")
    assert status == 0 and re.findall(r'lost: message \d+ of queue "(.*?)"', report) == [QUEUES[lost]]
    packed.start()
    assert take_all(packed, QUEUES) == BODIES[:lost] + BODIES[lost + 1 :]


def test_missing_pack_is_noticed(packed):
    packed.end()
    (path := packed.folder.files(PACKS)[0]).unlink()
    packed.server.check_refusal_to_start(path.name, "--repair")
