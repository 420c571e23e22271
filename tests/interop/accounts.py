"""Definitions files, and logging in as their users."""

import base64
import contextlib
import copy
import hashlib
import json
import os
import urllib.request

import pika
import pytest
from pika import spec

from server import REPOSITORY, Server
from waiting import HANG_UP_S
from wire import Wire, check_reply

# RabbitMQ 4.2.5's export of a made-up set-up, and its users' made-up passwords. `cert-only` has none.
SAMPLE = REPOSITORY / "tests/data/definitions-rabbitmq-4.2.json"
SAMPLE_PASSWORDS = {
    "guest": "guest",
    "ops-admin": "sample-admin-pw",
    "shop-app": "sample-shop-pw",
    "metrics": "sample-metrics-pw",
    "analytics-app": "sample-pässwörd-512",
    "legacy-billing": "sample-legacy-pw",
}


def password_of(name):
    return SAMPLE_PASSWORDS.get(name, f"secret-of-{name}")


def user(name, *tags):
    salt = os.urandom(4)
    salted = salt + hashlib.sha256(salt + password_of(name).encode()).digest()
    return {
        "name": name,
        "password_hash": base64.b64encode(salted).decode(),
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "tags": list(tags),
    }


def permission(name, vhost, configure=".*", write=".*", read=".*"):
    return {"user": name, "vhost": vhost, "configure": configure, "write": write, "read": read}


def definitions_flags(folder, definitions):
    path = folder / "definitions.json"
    path.write_text(json.dumps(definitions))
    return ["--definitions", path]


@contextlib.contextmanager
def broker_with(definitions, shards, folder):
    """Gives the URL of a broker that has these definitions."""
    if url := os.environ.get("AMQP_URL"):
        api = os.environ.get("MANAGEMENT_URL") or pytest.skip("needs MANAGEMENT_URL to import definitions")
        login = pika.URLParameters(url).credentials
        token = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
        headers = {"Authorization": f"Basic {token}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{api}/api/definitions", json.dumps(definitions).encode(), headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()
        yield url
        return
    server = Server(folder / "data", shards, flags=definitions_flags(folder, definitions)).start()
    try:
        yield server.url
    finally:
        server.stop()


class Logins(contextlib.ExitStack):
    """Opens connections as any user, and closes them on exit."""

    def __init__(self, url):
        super().__init__()
        self.base = pika.URLParameters(url)

    def params(self, name, vhost, password=None):
        params = copy.copy(self.base)
        params.virtual_host = vhost
        params.credentials = pika.PlainCredentials(name, password_of(name) if password is None else password)
        return params

    def channel(self, name, vhost, password=None):
        """A channel in confirm mode on a new connection."""
        connection = pika.BlockingConnection(self.params(name, vhost, password))
        self.callback(lambda: connection.is_open and connection.close())
        channel = connection.channel()
        channel.confirm_delivery()
        return channel

    def wire(self, name, vhost, password=None, **options):
        wire = Wire(self.params(name, vhost, password), **options)
        self.callback(wire.sock.close)
        return wire

    def expect_bad_login(self, name, password=None):
        """Gives the reply text."""
        wire = self.wire(name, "/", password, handshake=False)
        wire.greet()
        wire.start_ok()
        close = wire.poll(HANG_UP_S)
        assert close and close.is_a(spec.Connection.Close)
        check_reply(close.method, 403, [])
        return close.method.reply_text

    def expect_closed_vhost(self, name, vhost, *words):
        wire = self.wire(name, vhost, handshake=False)
        wire.log_in()
        wire.send(spec.Connection.TuneOk(2047, wire.frame_max, 0), channel=0)
        wire.send(spec.Connection.Open(vhost), channel=0)
        wire.expect_connection_error(530, *words)


@contextlib.contextmanager
def refused(code, *words):
    """The broker must close the channel that is used inside."""
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        yield
    check_reply(caught.value, code, words)


def take(channel, queue):
    """The bodies of all that is ready now."""
    return [body for _, _, body in iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None))]
