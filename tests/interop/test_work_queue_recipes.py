"""The recipes of docs/work-queues.md run as they are written, one after the other on one broker."""

import itertools
import re

import pytest

from server import REPOSITORY

pytestmark = pytest.mark.shardmq_only("RabbitMQ lacks these features")
LOCAL_BROKER = 'pika.ConnectionParameters("localhost")'


def test_each_recipe_does_what_the_page_says(managed, shardmq):
    page = (REPOSITORY / "docs/work-queues.md").read_text()
    start, *recipes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert LOCAL_BROKER in start
    start = start.replace(LOCAL_BROKER, f"pika.URLParameters({managed.server.url!r})")

    for recipe in recipes:
        names = {"work": lambda _: True, "steps_of": lambda _: [lambda: None], "islice": itertools.islice}
        # A worker's loop has no end, so this one stops after the recipe's message.
        exec(start + re.sub(r"channel\.consume\(.*?\)", r"islice(\g<0>, 1)", recipe), names)
        names["channel"].connection.close()

    queues = shardmq.json("queues")
    counts = {queue["name"]: (queue["messages_ready"], queue["messages_delayed"]) for queue in queues}
    assert {name: count for name, count in counts.items() if any(count)} == {
        "trials": (0, 2),
        "orders": (3, 0),
        "payments": (1, 0),
    }
    assert [warning for queue in queues for warning in queue["warnings"]] == []
    assert len(shardmq.json("exchanges", "browse", "later")) == 1
