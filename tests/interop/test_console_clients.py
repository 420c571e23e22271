"""Finding a client's connections, and what becomes of them when a password changes."""

import contextlib

import pika
import pytest
from playwright.sync_api import expect

from accounts import password_of, permission, user
from manage import Commands
from operating import Operator
from wire import Wire

pytestmark = [pytest.mark.shardmq_only("the console is shardmq's"), pytest.mark.time_limit(90)]


def test_the_filter_matches_a_clients_name_and_user_on_any_node(console, cluster):
    cluster.api().post(
        "definitions",
        {
            "users": [{"name": "shop", "password": "secret"}],
            "permissions": [{"user": "shop", "vhost": "/", "configure": "", "write": "", "read": ""}],
        },
    )
    named, of_shop = pika.URLParameters(cluster[2].url), pika.URLParameters(cluster[3].url)
    named.client_properties = {"connection_name": "Billing (EU)"}
    of_shop.credentials = pika.PlainCredentials("shop", "secret")
    with pika.BlockingConnection(named) as first, pika.BlockingConnection(of_shop) as second:
        first.channel()
        second.channel()
        console.open(cluster[1].http_url)
        console.log_in()
        rows = console.main.locator("tbody tr")
        for page in "Connections", "Channels":
            console.follow(page)
            expect(rows).to_have_count(2)
            for typed, shown in ("billing (e", "Billing (EU)"), ("shop", "shop"), (f":{named.port}", "Billing (EU)"):
                console.main.get_by_label("Filter by name, client or user").fill(typed)
                expect(rows).to_have_count(1)
                expect(rows).to_contain_text(shown)
            console.main.get_by_role("searchbox").fill("nobody")
            expect(console.main).to_contain_text("Nothing matches.")


def test_a_new_password_leaves_connections_open_unless_the_offer_is_taken(console, site):
    name, administrator = site.user(), site.user("administrator")
    wire, own = site.wire_as(name), site.wire_as(administrator)
    said = Commands(site.http_url)("users", "password", name, stdin=password_of(name))
    assert "leaves 1 connection open" in said

    def edit(name):
        console.follow("Users", name)
        console.press("Edit", console.card("Account"))
        expect(console.dialog.get_by_text("stay open")).to_be_hidden()
        console.fill({"Password": "new"})
        expect(console.dialog.get_by_text("stay open. This user has 1 connection.")).to_be_visible()

    console.open(site.http_url)
    console.log_in(administrator)
    edit(name)
    console.finish()
    expect(console.page.get_by_text("Password changed. Connections that are open stay open.")).to_be_visible()
    wire.barrier()

    for owner, connection in (name, wire), (administrator, own):
        own.barrier()
        edit(owner)
        console.finish({"Close this user's connections": True})
        connection.expect_connection_error(320, "password was changed")


def test_closing_a_users_connections_names_the_nodes_that_do_not_answer(console, cluster):
    operator = Operator(cluster)
    api, silent = operator.api(1), operator.name(3)
    api.post("definitions", {"users": [user("shop")], "permissions": [permission("shop", "/")]})
    assert api.status("DELETE", "connections/username/shop") == 204

    @contextlib.contextmanager
    def connect():
        parameters = pika.URLParameters(cluster[1].url)
        parameters.credentials = pika.PlainCredentials("shop", password_of("shop"))
        wire = Wire(parameters)
        with wire.sock:
            yield wire

    cluster.kill(3)
    operator.expect(1, "availability", unreachable_nodes=[silent], has_majority=True)
    with connect() as wire:
        assert api.delete("connections/username/shop") == {"unreachable_nodes": [silent]}
        wire.expect_connection_error(320)
    with connect() as wire:
        said = operator.commands(1).run("connections", "close", "--user", "shop", "--yes", status=3)
        assert "closed 1 connection" in said.stdout and silent in said.stderr
        wire.expect_connection_error(320)
    with connect() as wire:
        console.open(cluster[1].http_url)
        console.log_in()
        console.follow("Users", "shop")
        console.press("Edit", console.card("Account"))
        console.submit({"Password": "new", "Close this user's connections": True})
        expect(console.dialog.get_by_role("alert")).to_contain_text(f"could not be closed:{silent}")
        wire.expect_connection_error(320, "password was changed")
