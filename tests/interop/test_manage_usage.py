"""What the management commands share: finding the API, passwords, questions, progress and output."""

import json
import os
import socket
import threading
import unicodedata

import pytest
import trustme

from manage import Commands, stand_in

pytestmark = [pytest.mark.time_limit(30), pytest.mark.usefixtures("case_limit")]


@pytest.fixture
def closed_port():
    """Bound but not listening, so that nothing else can answer there."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


def url_of(holder):
    return f"http://127.0.0.1:{holder.getsockname()[1]}"


def test_absent_and_silent_brokers_are_failures(closed_port):
    url = url_of(closed_port)
    Commands(url).fails("status", saying=[url, "is the broker running", "SHARDMQ_API_URL"])
    Commands(url).fails("status", "--timeout", "500000000000years", saying=["is the broker running"])
    closed_port.listen()
    Commands(url).fails("status", "--timeout", "50ms", saying=[url, "--timeout"])


@pytest.mark.parametrize("status, body", [(200, b"<html>"), (200, b""), (302, b""), (404, b"Not here")])
def test_other_web_servers_are_told_apart(status, body):
    with stand_in(lambda *_: (status, body)) as (url, requests):
        Commands(url).fails("status", "--url", f"{url}/prefix/api/", saying=[f"{url}/prefix answered"])
    assert requests == [("GET", "/prefix/api/overview")]


def test_parked_option_is_not_sent_to_a_release_that_would_take_the_ready_messages():
    with stand_in(lambda *_: (200, {"shardmq_version": "0.1.0", "messages_ready": 5})) as (url, requests):
        for command in ("purge", "q", "--yes"), ("move", "q", "other"), ("browse", "q"):
            Commands(url).fails("queues", *command, "--parked", saying=["too old for --parked"])
    assert not any("parked" in path or method != "GET" for method, path in requests)


def test_passwords_are_never_repeated(shardmq, closed_port):
    absent = url_of(closed_port).removeprefix("http://")
    for url, words in {
        f"http://guest:hunter2@{shardmq.address}": 'refused user "guest"',
        f"http://guest:hunter2@{absent}": "no answer",
        f"amqp://guest:hunter2@{absent}": "http://",
        f"guest:hunter2@{absent}": "http://",
        f"http://guest:hunter2/x@{absent}": "percent-encoded",
        f"http://{absent}/hunter2@{absent}": "percent-encoded",
    }.items():
        for command in ["status", "--url", url], ["definitions", "import", "--from", url]:
            assert "hunter2" not in shardmq.fails(*command, saying=[words]).stderr
    url = f"http://guest:hunter2@{absent}"
    assert "hunter2" not in shardmq.fails("definitions", "import", url, saying=["--from"]).stderr
    shardmq.env["SHARDMQ_API_URL"] = url
    assert "hunter2" not in shardmq("queues", "--help") + shardmq("users", "add", "--help")


def test_login_comes_from_the_url_a_pipe_or_the_terminal(managed, shardmq):
    with shardmq.at_terminal("users", "add", "ops", "--tag", "management") as terminal:
        terminal.answer_secretly("new password", "p@ss/word")
        terminal.answer_secretly("again", "p@ss/word")
        assert terminal.status() == 0 and "p@ss" not in terminal.screen()
    with shardmq.at_terminal("users", "password", "ops") as terminal:
        terminal.answer_secretly("new password", "one")
        terminal.answer_secretly("again", "another")
        assert terminal.status() == 1

    assert "SHARD" not in shardmq("status", "--url", f"http://ops:p%40ss%2Fword@{shardmq.address}")
    shardmq.fails("users", "--url", f"http://ops@{shardmq.address}", stdin="p@ss/word\n", saying=["tags"])
    assert "Messages" in shardmq("status", "--url", f"http://ops@{shardmq.address}", stdin="p@ss/word\n")
    with shardmq.at_terminal("status", "--url", f"http://ops@{shardmq.address}") as terminal:
        terminal.answer_secretly('password of "ops"', "p@ss/word")
        assert terminal.status() == 0 and "p@ss" not in terminal.screen()


def test_https_trusts_only_the_given_authority(new_server, tmp_path):
    ca, pem = trustme.CA(), tmp_path / "server.pem"
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (tmp_path / "ca.pem").write_bytes(b"\xef\xbb\xbf" + ca.cert_pem.bytes().replace(b"\n", b"\r\n"))
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    server = new_server(flags=["--https", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem]).start()
    shardmq, url = Commands(server.http_url), f"https://{server.ready['https']}"

    assert "guest" in shardmq("users", "--url", url, "--ca-file", tmp_path / "ca.pem")
    shardmq("definitions", "import", "--dry-run", "--from", url, "--from-ca-file", tmp_path / "ca.pem")
    shardmq.fails("users", "--url", url, saying=["certificate", "--ca-file"])
    shardmq.fails("users", "--url", url, "--ca-file", tmp_path / "other.pem", saying=["certificate"])
    shardmq.fails("users", "--url", url, "--ca-file", os.devnull, saying=["no PEM certificate"])
    shardmq.fails("users", "--ca-file", tmp_path / "ca.pem", saying=["https://"])


def test_loopback_is_not_reached_through_a_proxy():
    with stand_in(lambda *_: (200, [])) as (url, _), stand_in(lambda *_: (502, b"")) as (proxy, proxied):
        shardmq = Commands(url)
        shardmq.env.update(HTTP_PROXY=proxy, http_proxy=proxy, ALL_PROXY=proxy)
        for host in "127.0.0.1", "localhost":
            assert shardmq("queues", "--url", url.replace("127.0.0.1", host)) == "no queues\n"
    assert proxied == []


def test_destructive_commands_refuse_without_a_terminal(managed, shardmq):
    managed.fill([managed.queue(name="jobs", bind=managed.exchange("fanout", "events", durable=True))], 1)
    shardmq("policies", "set", "cap", "jobs", "max-length=5")
    before = shardmq("definitions", "export")
    for command in (
        "queues delete jobs",
        "queues purge jobs",
        "exchanges delete events",
        "bindings remove events jobs",
        "connections close --user guest",
        "users revoke guest",
        "users delete guest",
        "vhosts delete /",
        "policies delete cap",
    ):
        shardmq.fails(*command.split(), stdin="y\n", saying=["no terminal", "--yes"])
    shardmq.fails("queues", "delete", "", "--yes", saying=["empty"])
    assert shardmq("definitions", "export") == before
    assert managed.ready("jobs") == 1


def test_terminal_is_asked_and_only_yes_goes_ahead(managed, shardmq):
    managed.fill([managed.queue(name="jobs")], 2)
    for answer, status, left in ("", 1, 2), ("no", 1, 2), ("y", 0, 0):
        with shardmq.at_terminal("queues", "purge", "jobs") as terminal:
            terminal.answer('purge queue "jobs" in vhost "/" of 2 messages? [y/N]', answer)
            assert (terminal.status(), managed.ready("jobs")) == (status, left)


def test_long_move_shows_progress_and_outlasts_the_timeout():
    started, seen = threading.Event(), threading.Event()

    def answer(method, path):
        if method == "GET":
            return 200, {"shardmq_version": "1", "messages": 60 if started.is_set() else 100}
        started.set()
        seen.wait(10)
        return 200, {"moved": 100, "left": 0, "reasons": []}

    with stand_in(answer) as (url, _):
        with Commands(url).at_terminal("queues", "move", "a", "b", "--timeout", "900ms") as terminal:
            terminal.expect("moved about 40 of 100 (1 s)")
            seen.set()
            terminal.expect("\r\x1b[Kmoved 100 messages")
            assert terminal.status() == 0


def test_control_characters_stay_text(managed, shardmq):
    odd = "\x1b[2J\x07\x9b\x7f\u202e\t"
    queue = managed.queue({odd: odd}, bind="amq.direct", key=odd, name=odd)
    managed.publish("amq.direct", odd, f"{odd}\r\n".encode(), headers={odd: [{odd: odd}]})
    for command in (
        ["queues"],
        ["bindings"],
        ["queues", "show", queue],
        ["queues", "browse", queue],
        ["queues", "browse", queue, "--full"],
        ["exchanges", "explain", "amq.direct", odd],
    ):
        text, as_json = shardmq(*command), shardmq(*command, "--json")
        assert r"\u{1b}[2J" in text and json.dumps(odd) in json.dumps(json.loads(as_json))
        assert {it for it in text + as_json if unicodedata.category(it) in ("Cc", "Cf")} == {"\n"}
    conflict = shardmq.fails("queues", "declare", queue, "--transient", saying=["durable"]).stderr
    assert {it for it in conflict if unicodedata.category(it) in ("Cc", "Cf")} == {"\n"}


def test_columns_line_up_under_wide_characters():
    users = [{"name": "日本語", "tags": ["a"]}, {"name": "täglich", "tags": ["b", "c"]}]
    with stand_in(lambda *_: (200, users)) as (url, _):
        assert Commands(url)("users").splitlines() == ["NAME     TAGS", "日本語   a", "täglich  b, c"]


def test_closed_pipe_is_no_failure_but_a_full_disk_is(shardmq):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, open("/dev/full", "w") as full:
        shardmq("exchanges", stdout=closed)
        shardmq.fails("definitions", "export", stdout=full, saying=["cannot write to standard output"])
