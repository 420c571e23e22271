"""The console's Events page, and its refusal to demote the last administrator."""

import pytest
from playwright.sync_api import expect

from management import Api
from operating import Operator

pytestmark = pytest.mark.time_limit(90)

MARKUP = "<img src=x onerror=alert(1)>"


def test_events_of_all_nodes_and_the_last_administrator(console, cluster):
    operator, broker = Operator(cluster), cluster.broker(2)
    broker.fill([broker.queue({"x-max-length": 100}, bind="amq.direct", key="new", name="orders")], 3)
    broker.ch.queue_purge("orders")
    broker.queue(name=MARKUP)
    Api(cluster[3].http_url, ("guest", "wrong")).refused(401, "GET", "overview")
    console.open(cluster[1].http_url)
    console.log_in()

    console.follow("Users", "guest")
    console.press("Edit", console.card("Account"))
    console.submit({"administrator": False})
    expect(console.dialog.get_by_role("alert")).to_contain_text("no administrator who can log in")
    console.press("Cancel", console.dialog)
    assert operator.api(3).get("whoami")["tags"] == ["administrator"]

    console.follow("Events")
    expect(console.main.get_by_role("row").nth(1)).to_contain_text("status: 400")
    expect(console.row("queue.purged")).to_contain_text("messages: 3")
    expect(console.row("queue.purged")).to_contain_text(operator.name(2))
    expect(console.row("user.authentication.failure")).to_contain_text(operator.name(3))
    expect(console.row("queue.created").first).to_contain_text(MARKUP)
    console.main.get_by_role("searchbox").fill("purged")
    expect(console.main.get_by_role("row")).to_have_count(2)
