"""The history behind the charts, and what the console says when nodes do not answer."""

import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from accounts import permission, user
from cluster import LOCAL, SETTLE_S
from management import TAKE, Api, message
from operating import QUORUM, Operator
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no such routes")

RECENT = {"age": 600}
QUEUE = "queues/{v}/q/history"
OVERVIEW = "overview/history"


def wait_for(api, path, **latest):
    """Waits until the newest sample has these values, and gives the history."""

    def has_them():
        history = api.get(path, **RECENT)
        return all(history[column][-1:] == [value] for column, value in latest.items()) and history

    return until(has_them, SETTLE_S)


def counted(history, column):
    """The number of messages that a column of rates adds up to."""
    times = history["timestamps"]
    steps = zip(history[column][1:], times, times[1:])
    return round(sum(rate * (end - start) / 1000 for rate, start, end in steps if rate is not None))


def strokes(console, card, series=0):
    """The unbroken parts of a chart's line, each as the heights of its points, from 0 to 1."""
    path = console.card(card).locator(f"path.series-{series}").get_attribute("d")
    heights = [re.findall(r" ([\d.]+)", part) for part in path.split("M")[1:]]
    return [[round(1 - float(y) / 1000, 2) for y in part] for part in heights]


@pytest.mark.time_limit(90)
def test_history_is_there_when_a_page_opens_and_only_for_those_who_may_see_it(new_site, console):
    site = new_site()
    api, tenant = site.api, site.api_for(site.user("management"))
    hidden = Api(site.http_url, vhost=site.add_vhost("hidden"))
    for name in "q", "again":
        site.queue(name=name)
    hidden.put("queues/{v}/q")
    first_round = wait_for(hidden, QUEUE, messages=0)["timestamps"][-1]
    until(lambda: max(api.get(OVERVIEW)["timestamps"], default=0) >= first_round)
    site.fill(["q"], 41)
    api.post("queues/{v}/q/get", TAKE)
    hidden.post("exchanges/{v}/amq.default/publish", message("q"))
    site.fill(["again"], 9)

    everything = wait_for(api, OVERVIEW, messages=50)
    own, queue = wait_for(tenant, OVERVIEW, messages=49), wait_for(tenant, QUEUE, messages_ready=40)
    assert [counted(history, "publish_rate") for history in (everything, own, queue)] == [51, 50, 41]
    assert counted(queue, "deliver_get_rate") == 1
    tenant.refused(401, "GET", "queues/hidden/q/history")
    tenant.refused(401, "GET", "shards/history")
    stranger = site.api_for(site.user("management", permissions=None))
    assert stranger.get(OVERVIEW)["messages"] == []
    api.refused(400, "GET", QUEUE, None, "age", age="yesterday")

    ranges = {"lengths_age": 60, "lengths_incr": 1, "msg_rates_age": 60, "msg_rates_incr": 1}
    shown = tenant.get("queues/{v}/q", **ranges)
    for details, newest in (shown["messages_details"], 40), (shown["message_stats"]["publish_details"], 41):
        first, *_, last = details["samples"]
        assert (first["sample"], last["sample"]) == (newest, 0)
        assert details["avg_rate"] == pytest.approx(1000 * newest / (first["timestamp"] - last["timestamp"]))
    assert tenant.get("overview", **ranges)["queue_totals"]["messages_details"]["samples"][0]["sample"] == 49
    assert api.get("vhosts/hidden", **ranges)["messages_ready_details"]["samples"][0]["sample"] == 1
    assert "samples" not in api.get("queues/{v}/q", lengths_age=60)["messages_details"]
    api.refused(400, "GET", "overview", None, "lengths_incr", lengths_age=60, lengths_incr=0)

    wait_for(api, "queues/{v}/again/history", messages=9)
    api.delete("queues/{v}/again")
    api.put("queues/{v}/again")
    assert set(api.get("queues/{v}/again/history", **RECENT)["messages"]) <= {0}

    console.open(site.http_url)
    console.log_in()
    console.follow("Queues")
    console.row(site.vhost).get_by_role("link", name="q", exact=True).click()
    console.expect_depth(ready=40, unacked=0)
    depth = console.card("Queued messages")
    expect(depth.get_by_role("button", pressed=True)).to_have_text("10 min")
    assert strokes(console, "Queued messages")[-1][-1] == 1
    for label in "Day", "10 min":
        console.press(label, depth)
        expect(console.card("Messages per second").get_by_role("button", pressed=True)).to_have_text(label)
    (line,) = strokes(console, "Queued messages")
    assert (line[0], line[-1]) == (0, 1)
    console.follow("Shards")
    expect(console.card("Busy time").locator("path.series-2")).to_have_attribute("d", re.compile("^M"))


def busy_day(age):
    """A history with the broker's steps. It has a backlog at its middle, and a gap that ends at its last quarter."""
    now, step = 1_800_000_000_000, {3600: 30, 86_400: 300}[age]
    times = [*range(now - 1000 * (age - step), now + 1, 1000 * step)]
    shares = [1 - (now - time) / 1000 / age for time in times]

    def column(value):
        return [None if 0.7 < share < 0.75 else value(share) for share in shares]

    backlog = column(lambda share: round(40_000 * math.exp(-((share - 0.5) ** 2) * 200)))
    rates = [None, *column(lambda share: round(900 + 600 * math.sin(7 * share), 3))[1:]]
    idle = column(lambda _: 0)
    depths = {"messages": backlog, "messages_ready": backlog, "messages_unacknowledged": idle}
    flows = {"publish_rate": rates, "deliver_get_rate": idle, "ack_rate": idle, "redeliver_rate": idle}
    return {"now": now, "timestamps": times, **depths, **flows}


def test_a_whole_hour_and_day_fill_the_chart_and_each_sample_can_be_read(site, console):
    assert busy_day(3600).keys() == site.api.get(OVERVIEW).keys()
    console.page.route(
        re.compile("/overview/history"),
        lambda route: route.fulfill(json=busy_day(int(route.request.url.rpartition("=")[2]))),
    )
    console.open(site.http_url)
    console.log_in()
    depth = console.card("Queued messages")
    expect(depth.get_by_role("button", pressed=True)).to_have_text("Hour")
    for label, samples in ("Hour", 120), ("Day", 288):
        console.press(label, depth)
        expect(depth.locator("rect")).to_have_count(samples - 1)
        before_gap, _ = strokes(console, "Queued messages")
        assert before_gap[samples // 2 - 1] == 1
        line, grid = (
            depth.locator(f"path.{name}").evaluate("it => it.getBBox().width") for name in ("series-0", "grid")
        )
        assert 0.98 < line / grid <= 1
        expect(depth.locator(".y-axis span")).to_have_text(["40K", "20K", "0"])
        expect(depth.locator("title").nth(samples // 2 - 2)).to_contain_text("Ready: 40,000")
        expect(depth.locator("title").nth(round(samples * 0.72))).to_contain_text("Ready: not measured")


def test_sampling_is_no_use_of_a_queue(site):
    site.queue(name="q")
    site.fill(["q"], 1)
    site.queue({"x-expires": 6000}, name="unused")
    idle_since = site.settled(lambda: site.api.get("queues/{v}/q").get("idle_since"))
    until(lambda: site.api.status("GET", "queues/{v}/unused") == 404, SETTLE_S)
    wait_for(site.api, QUEUE, messages=1)
    assert site.api.get("queues/{v}/q")["idle_since"] == idle_since


def test_queues_that_come_and_go_leave_no_gap_in_the_totals(cluster):
    api, broker, ending = Api(cluster[1].http_url), cluster.broker(1), threading.Event()
    queue = cluster.broker(2).queue(LOCAL)
    broker.store([queue], [b"ready"] * 2)
    broker.ch.basic_get(queue)
    broker.publish("", queue, b"delayed", headers={"x-deliver-after": 3_600_000})
    start = wait_for(api, OVERVIEW, messages=3, messages_ready=1, messages_unacknowledged=1)["timestamps"][-1]

    def churn(channel, name):
        while not ending.is_set():
            channel.queue_declare(name, durable=True, arguments=QUORUM)
            channel.queue_delete(name)

    def three_more_totals():
        history = api.get(OVERVIEW, **RECENT)
        totals = history["messages"][history["timestamps"].index(start) + 1 :]
        return len(totals) >= 3 and totals

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(churn, cluster.broker(2 + n % 2).ch, f"brief{n}") for n in range(4)]
        try:
            totals = until(three_more_totals, SETTLE_S)
        finally:
            ending.set()
    for worker in workers:
        worker.result()
    assert set(totals) == {3}


def test_every_page_says_when_figures_are_partial_or_stale_and_charts_have_gaps(console, cluster):
    operator = Operator(cluster)
    api = operator.api(1)
    api.post("definitions", {"users": [user("viewer", "management")], "permissions": [permission("viewer", "/")]})
    cluster.broker(1).fill([operator.declare(1, "near")], 20)
    cluster.broker(2).store([operator.declare(2, "q")], [b"job"] * 60)
    cluster.broker(3).store([operator.declare(3, "safe", QUORUM)], [b"job"] * 30)
    depths = {QUEUE: 60, "queues/{v}/safe/history": 30, OVERVIEW: 110}
    console.open(cluster[1].http_url)
    console.log_in("viewer")
    console.press("10 min", console.card("Queued messages"))
    console.expect_depth(ready=110, unacked=0)
    for path, depth in depths.items():
        wait_for(api, path, messages=depth)
    notice = console.main.get_by_role("status")
    expect(notice).to_have_count(0)

    cluster.kill(2, 3)
    partial = f"Figures are partial: {operator.name(2)} and {operator.name(3)} do not answer"
    console.skip_to_next_poll()
    console.expect_depth(ready=20, unacked=0)
    expect(console.main.get_by_role("alert")).to_contain_text("leave out 2 unavailable queues")
    assert api.get("overview")["unreachable_nodes"] == operator.names(2, 3)
    for page in "Queues", "Exchanges", "Connections", "Channels", "Overview":
        console.follow(page)
        expect(notice).to_contain_text(partial)
        expect(notice).to_contain_text("not part of a majority")
    wait_for(api, OVERVIEW, messages=None, publish_rate=None)
    wait_for(api, "queues/{v}/near/history", messages=20)

    cluster.start(2, 3)
    expect(notice).to_have_count(0, timeout=SETTLE_S * 1000)
    for path, depth in depths.items():
        history = wait_for(api, path, messages=depth)
        assert set(history["messages"][history["messages"].index(depth) :]) == {depth, None}
    until(lambda: len(strokes(console, "Queued messages")) >= 2, SETTLE_S)

    # This page polls nothing. It opens well before its node is killed, as the browser then fetches the icon again.
    console.press("Log out", console.page)
    console.log_in()
    console.follow("Definitions")

    # A frozen node keeps its links, and the console's own keeps its socket.
    cluster[3].freeze()
    expect(notice).to_contain_text(f"{operator.name(3)} does not answer", timeout=SETTLE_S * 1000)
    cluster[3].thaw()
    stale = console.page.get_by_text("This page is stale")
    cluster[1].freeze()
    until(lambda: console.skip_to_next_poll() or stale.is_visible(), SETTLE_S)
    cluster[1].thaw()
    console.skip_to_next_poll()
    expect(stale).to_have_count(0, timeout=SETTLE_S * 1000)

    cluster.kill(1)
    console.skip_to_next_poll()
    expect(stale).to_be_visible()
