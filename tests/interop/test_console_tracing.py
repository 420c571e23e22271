"""The console's tracing switch, and its lists of unroutable keys and publishers."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.time_limit(90), pytest.mark.shardmq_only("this is shardmq's console")]

MARKUP = "<b>bold</b>"


def test_switch_unroutable_keys_and_publishers(console, site):
    site.params.client_properties = {"connection_name": f"billing {MARKUP}"}
    channel = site.connect().channel()
    channel.confirm_delivery()
    site.queue(bind=site.exchange("topic", "events"), key="order.#", name="orders")
    for key in "order.paid", f"odrer.{MARKUP}", f"odrer.{MARKUP}":
        channel.basic_publish("events", key, b"")

    user = site.user("administrator")

    console.open(site.http_url)
    console.log_in(user)
    console.follow("Vhosts")
    for label, is_traced in ("Trace", True), ("Stop tracing", False):
        console.do(label, within=console.row(site.vhost))
        expect(console.row(site.vhost).get_by_text("tracing", exact=True)).to_have_count(int(is_traced))
        assert site.api.get("vhosts/{v}")["tracing"] is is_traced

    console.page.goto(f"{site.http_url}/#/queue?vhost={site.vhost}&name=orders")
    publisher = console.card("Publishers").get_by_role("row").last
    for text in f"billing {MARKUP}", "guest", "/s":
        expect(publisher).to_contain_text(text)
    expect(publisher).not_to_contain_text("about")

    console.page.goto(f"{site.http_url}/#/exchange?vhost={site.vhost}&name=events")
    keys = console.card("Unroutable keys")
    expect(keys.get_by_role("row")).to_have_count(2)
    expect(keys.get_by_role("cell").first).to_have_text(f"odrer.{MARKUP}dropped")
    expect(keys.get_by_role("cell").last).to_have_text("2")
    expect(console.main.locator("b")).to_have_count(0)

    site.api.put(f"permissions/{{v}}/{user}", dict.fromkeys(["configure", "write", "read"], ""))
    console.skip_to_next_poll()
    expect(keys).to_contain_text("Your permissions do not let you read this.")
