"""What the web console shows of a cluster, in a real browser."""

from playwright.sync_api import expect

from cluster import SETTLE_S
from management import escape
from operating import QUORUM, Operator
from sandbox import DRIVER
from waiting import until

MARKUP = "<b>bold</b>"


def test_nodes_leaders_and_troubles_show_only_in_a_cluster(console, cluster, new_server):
    operator = Operator(cluster)
    operator.declare(3, escape(MARKUP))
    cluster.broker(1).fill([operator.declare(1, "safe", QUORUM)], 4)
    operator.wait_until_whole()
    console.open(cluster[2].http_url)
    console.log_in()
    expect(console.card("Broker")).to_contain_text(operator.name(2))
    expect(console.card("Broker")).to_contain_text(f"I/O driver{DRIVER}")

    console.follow("Queues")
    expect(console.row(MARKUP)).to_contain_text("shardmq-3")
    console.follow("Cluster")
    expect(console.main).to_contain_text("3 of 3")
    expect(console.row(cluster.address(1)).get_by_role("cell").nth(4)).to_have_text("1")
    expect(console.row(cluster.address(3))).to_contain_text(DRIVER)
    expect(console.card("Queues in trouble")).to_contain_text("Every queue is within reach")
    console.page.get_by_role("button", name="Rebalance").click()
    console.page.get_by_role("button", name="Start").click()
    expect(console.page.get_by_text("Rebalancing has started.")).to_be_visible()
    until(lambda: not operator.api(1).get("cluster")["rebalance"]["active"], SETTLE_S)

    # A phone's screen has room for every column that is shown, so that no figure or button is out of sight.
    operator.api(1).put("vhost-limits/{v}/max-publish-rate", {"value": 5000})
    cluster.broker(1).wire().consume(operator.declare(1, "busy"))
    size = console.page.viewport_size
    console.page.set_viewport_size({"width": 390, "height": 800})
    for *links, last_cell in (
        ("Queues", "busy", "Unacked"),
        ("Limits", "Clear"),
        ("Events", "PUT /api/vhost-limits"),
        ("Cluster", "Lag"),
    ):
        console.follow(*links)
        expect(console.main.get_by_role("table").first.get_by_text(last_cell).first).to_be_visible()
        assert console.main.locator(".table").first.evaluate("table => table.scrollWidth - table.clientWidth") == 0
    console.page.set_viewport_size(size)

    cluster.kill(3)
    console.skip_to_next_poll()
    expect(console.row(cluster.address(3))).to_contain_text("down")
    expect(console.row(MARKUP)).to_contain_text("down")
    expect(console.row("safe")).to_contain_text("2 of 3")
    expect(console.main.locator("b")).to_have_count(0)

    console.follow("Cluster", "safe")
    console.expect_depth(ready=4, unacked=0)
    expect(console.card("Status")).to_contain_text(f"Leader{operator.name(1)}")
    expect(console.card("Status")).to_contain_text(f"{operator.name(3)}offline")
    console.follow("Queues", MARKUP)
    expect(console.main.get_by_role("alert")).to_have_text("This queue's node is out of reach.")

    console.open(new_server().start().http_url)
    console.log_in()
    expect(console.page.get_by_role("link", name="Cluster")).to_have_count(0)
