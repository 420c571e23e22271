"""`shardmq trace`, and the commands that show unroutable keys and publishers."""

import contextlib
import json
import signal
import subprocess

import pytest
import trustme
from pika import spec

from accounts import password_of
from manage import Commands
from management import pick
from server import BINARY
from waiting import until

pytestmark = pytest.mark.shardmq_only("these are shardmq's commands")


@contextlib.contextmanager
def tracing(site, *flags):
    """Gives the process, once it is ready."""
    command, pipe = [BINARY, "trace", "--vhost", site.vhost, *flags], subprocess.PIPE
    with subprocess.Popen(command, env=Commands(site.http_url).env, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.stderr.readline().startswith("tracing vhost")
            yield process
        finally:
            process.kill()


def is_traced(site):
    return site.api.get("vhosts/{v}")["tracing"]


def own_queue(site):
    (queue,) = [it for it in site.api.get("queues/{v}") if it["exclusive"]]
    return queue


def url_of(site, user):
    return ["--url", f"http://{user}:{password_of(user)}@{Commands(site.http_url).address}"]


def stop(process, how=signal.SIGINT):
    process.send_signal(how)
    assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.mark.parametrize("end", ["SIGINT", "SIGTERM", "closed pipe", "count"])
def test_tracing_goes_off_however_the_command_ends(site, end):
    site.queue(bind="amq.topic", key="#", name="q")
    with tracing(site, *(["--count", "1"] if end == "count" else [])) as process:
        site.publish("amq.topic", "a.b", b"two\nlines\x1b[2J")
        line = process.stdout.readline()
        assert "  publish    amq.topic [a.b] -> q  guest (127.0.0.1:" in line
        assert line.endswith("  two\\nlines\\u{1b}[2J\n")
        if end.startswith("SIG"):
            process.send_signal(signal.Signals[end])
        elif end == "closed pipe":
            process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, "")
    assert not is_traced(site)
    assert site.api.get("exchanges/{v}/amq.rabbitmq.trace/bindings/source") == []


def test_signal_ends_the_command_while_its_output_is_blocked(site):
    with tracing(site, "--json") as process:
        for _ in range(3):
            site.publish("amq.topic", "k", b"." * 100_000)
        assert process.stdout.read(1) == "{"
        stop(process, signal.SIGTERM)
    assert not is_traced(site)


def test_slow_output_loses_traces_and_says_so(site):
    with tracing(site, "--json") as process:
        # These fill the pipe, and the large ones then pass the limit of the command's backlog.
        site.fill([site.queue({"x-max-length": 0})], 1000)
        for _ in range(8):
            site.publish("amq.topic", "k", bytes(15 << 20))
            until(lambda: own_queue(site)["messages"] == 0)
        process.terminate()
        assert process.wait() == 0
        assert "the output was too slow for" in process.stderr.read()


@pytest.mark.parametrize("hindrance", ["blocked output", "SIGSTOP"])
def test_traces_that_wait_do_not_fill_the_vhosts_quota(site, hindrance):
    site.api.put("vhost-limits/{v}/max-message-bytes", {"value": 4_000_000})
    queue, wire = site.queue({"x-max-length": 0}), site.confirming_wire()
    with tracing(site, "--json") as process:
        if hindrance == "SIGSTOP":
            process.send_signal(signal.SIGSTOP)
        for _ in range(300):
            wire.publish("", queue, bytes(100_000))
            assert wire.next().is_a(spec.Basic.Ack)


def test_api_with_tls_leads_only_to_amqp_with_tls(new_site, tmp_path):
    ca, pem = trustme.CA(), tmp_path / "server.pem"
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    https = ["--https", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem]

    def flags_for(site):
        return ["--url", f"https://{site.server.ready['https']}", "--ca-file", tmp_path / "ca.pem"]

    site = new_site(*https)
    Commands(site.http_url).fails("trace", *flags_for(site), saying=["no amqp/ssl listener", "--amqp-url"])
    site = new_site(*https, "--tls-listen", "127.0.0.1:0")
    with tracing(site, *flags_for(site)) as process:
        assert [it["ssl"] for it in site.api.get("connections") if "user_provided_name" in it] == [True]
        stop(process)


def test_tracing_stays_on_for_whoever_still_needs_it(site):
    with tracing(site) as first, tracing(site) as second:
        stop(first)
        assert is_traced(site)
        stop(second)
    assert not is_traced(site)

    shardmq = Commands(site.http_url)
    shardmq("vhosts", "tracing", site.vhost, "on")
    with tracing(site) as process:
        stop(process)
    assert is_traced(site)
    shardmq("vhosts", "tracing", site.vhost, "off")
    assert not is_traced(site)


def test_command_ends_with_an_error_when_another_turns_tracing_off(site):
    with tracing(site) as first, tracing(site, *url_of(site, site.user("monitoring"))) as second:
        stop(first)
        assert second.wait() == 1
        assert "someone else has turned tracing off" in second.stderr.read()
    assert not is_traced(site)


def test_nothing_gathers_after_sigkill(site):
    with tracing(site):
        pass
    until(lambda: site.api.get("queues/{v}") == [])
    site.publish("amq.topic", "k", b"")
    assert is_traced(site)
    assert site.api.get("exchanges/{v}/amq.rabbitmq.trace/bindings/source") == []
    assert site.api.get("exchanges/{v}/amq.rabbitmq.trace/unroutable") == []


def test_filters_choose_the_lines(site):
    for queue in "eu", "us":
        site.queue(bind="amq.topic", key=f"*.{queue}", name=queue)
    everything = [("publish", "paris"), ("publish", "boston"), ("publish", "direct")]
    everything += [("deliver", "paris"), ("deliver", "boston")]
    chosen = {
        (): range(5),
        ("--exchange", "amq.default"): [2],
        ("--queue", "us"): [1, 4],
        ("--key", "order.*"): [0, 3],
        ("--text", "osto"): [1, 4],
        ("--text", "acme", "--exchange", "amq.topic"): [0, 3],
    }
    with contextlib.ExitStack() as stack:
        processes = {
            flags: stack.enter_context(tracing(site, "--json", "--count", str(len(lines)), *flags))
            for flags, lines in chosen.items()
        }
        site.publish("amq.topic", "order.eu", b"paris", headers={"tenant": "acme"})
        site.publish("amq.topic", "refund.us", b"boston")
        site.publish("", "nowhere", b"direct", message_id="acme")
        site.get("eu")
        site.get("us")
        for flags, process in processes.items():
            lines = [json.loads(line) for line in process.stdout]
            assert sorted(pick(it, "event", "body") for it in lines) == sorted(everything[n] for n in chosen[flags])
            assert process.wait() == 0
    assert not is_traced(site)


def test_refusals_name_their_cause_and_leave_tracing_off(site):
    shardmq, scope = Commands(site.http_url), ["--vhost", site.vhost]
    shardmq.fails("trace", "--vhost", "missing", saying=['no vhost "missing"'])
    shardmq.fails("trace", *scope, *url_of(site, site.user("monitoring")), saying=["cannot turn tracing on"])
    unread = site.user("administrator", permissions={"read": r"^amq\.gen"})
    shardmq.fails("trace", *scope, *url_of(site, unread), saying=["read access", "amq.rabbitmq.trace"])
    shardmq.fails("trace", *scope, "--amqp-url", "nonsense", saying=["--amqp-url"])
    assert not is_traced(site)


def test_lost_connection_is_an_error_and_tracing_still_goes_off(site):
    with tracing(site) as process:
        (own,) = until(lambda: [it for it in site.api.get("vhosts/{v}/connections") if "user_provided_name" in it])
        Commands(site.http_url)("connections", "close", own["name"], "--yes")
        assert process.wait() == 1
        assert "CONNECTION_FORCED" in process.stderr.read()
    assert not is_traced(site)


def test_unroutable_keys_and_publishers_are_shown(site):
    shardmq, scope = Commands(site.http_url), ["--vhost", site.vhost]
    assert shardmq("exchanges", "unroutable", "amq.topic", *scope) == "no unroutable keys\n"
    site.publish("amq.topic", "ty\npo", b"")
    (row,) = shardmq.table("exchanges", "unroutable", "amq.topic", *scope)
    assert pick(row, "KEY", "COUNT", "USER") == ("ty\\npo", "1", "guest")

    site.publish("", site.queue(name="q"), b"")
    assert row["CONNECTION"] in shardmq("queues", "show", "q", *scope).partition("PUBLISHER")[2]
    assert [it["user"] for it in shardmq.json("queues", "show", "q", *scope)["publisher_details"]] == ["guest"]
