"""A client of the HTTP API, and the object behind the `site` fixture."""

import copy
import json
import uuid
from urllib.parse import quote

import pika
import requests

from accounts import password_of, user
from client import Broker
from storage import DataFolder, StoringBroker
from waiting import until
from wire import Wire

SHARDS = 3
CASE_S = 40  # the limit on a case, which may wait for statistics several times
LAG_S = 15  # longest wait for RabbitMQ's statistics, or for a rate
GUEST = "guest", "guest"
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
TAKE = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}


def escape(name):
    return quote(name, safe="")


def message(key, payload="m", **properties):
    """The body of a request to publish."""
    return {"routing_key": key, "payload": payload, "payload_encoding": "string", "properties": properties}


def names(items):
    return [item["name"] for item in items]


def pick(item, *fields):
    return tuple(item.get(field) for field in fields)


class Api:
    """Paths are relative to /api/ unless they start with a slash. `{v}` in one stands for the vhost."""

    def __init__(self, url, login=GUEST, vhost="/", verify=True):
        self.url, self.vhost = url, vhost
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy and no .netrc
        self.session.verify = verify
        self.session.auth = login and tuple(part.encode() for part in login)

    def send(self, method, path, body=None, headers=None, **query):
        """Gives the response, whatever its status. A body that is not bytes is sent as JSON."""
        path = path.replace("{v}", escape(self.vhost))
        return self.session.request(
            method,
            self.url + (path if path.startswith("/") else f"/api/{path}"),
            params=query,
            data=body if body is None or isinstance(body, bytes) else json.dumps(body),
            headers={"Content-Type": "application/json", **(headers or {})},
            timeout=CASE_S,
        )

    def status(self, method, path, body=None, **options):
        return self.send(method, path, body, **options).status_code

    def call(self, method, path, body=None, **options):
        """Gives the answer, if any, to a request that must succeed."""
        response = self.send(method, path, body, **options)
        assert response.ok, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get(self, path, **query):
        return self.call("GET", path, **query)

    def put(self, path, body=None):
        return self.call("PUT", path, body or {})

    def post(self, path, body, **query):
        return self.call("POST", path, body, **query)

    def delete(self, path, **options):
        return self.call("DELETE", path, **options)

    def refused(self, status, method, path, body=None, *words, **options):
        """Checks the status, and that the reason has these words; gives the error."""
        response = self.send(method, path, body, **options)
        assert response.status_code == status, f"{method} {path}: {response.text}"
        error = response.json()
        assert error["error"] and error["reason"]
        for word in words:
            assert word in str(error["reason"])
        return error


class Site(StoringBroker):
    """A vhost of a case's own, in which names need not be unique. `api` is logged in as an administrator."""

    def __init__(self, server, amqp_url=None, http_url=None):
        self.vhost = f"case-{uuid.uuid4().hex[:12]}"
        self.http_url = http_url or server.http_url
        self.folder = server and DataFolder(server.data_dir)
        url = amqp_url or server.url
        login = pika.URLParameters(url).credentials
        self.login = login.username, login.password
        self.made = []  # paths of what `clean_up` deletes
        self.api = self.api_for(self.login)
        self.add_vhost(self.vhost)
        Broker.__init__(self, url, server)

    def attach(self, url):
        if self.server:
            self.api.url = self.http_url = self.server.http_url
        super().attach(f"{url.rpartition('/')[0] if url.count('/') > 2 else url}/{self.vhost}")

    def api_for(self, login):
        """Takes the name of a user from `user`, a name and a password, or None."""
        return Api(self.http_url, (login, password_of(login)) if isinstance(login, str) else login, self.vhost)

    def add_vhost(self, name):
        self.made.append(f"vhosts/{escape(name)}")
        self.api.put(self.made[-1])
        self.api.put(f"permissions/{escape(name)}/{self.login[0]}", EVERYTHING)
        return name

    def user(self, *tags, permissions=EVERYTHING):
        """Makes a user, with these permissions in the vhost if any; gives its name."""
        name = f"{self.vhost}-user{len(self.made)}"
        self.made.append(f"users/{name}")
        self.api.put(f"users/{name}", user(name, *tags))
        if permissions:
            self.api.put(f"permissions/{{v}}/{name}", {**EVERYTHING, **permissions})
        return name

    def wire_as(self, name, password=None, vhost=None, **options):
        params = copy.copy(self.params)
        params.virtual_host = vhost or self.vhost
        params.credentials = pika.PlainCredentials(name, password or password_of(name))
        self.wires.append(Wire(params, **options))
        return self.wires[-1]

    def connection_name(self, wire):
        """Waits until the API lists this connection."""
        name = f"{wire.address} -> {self.params.host}:{self.params.port}"
        self.settled(lambda: name in names(self.api.get("connections")))
        return name

    def policy(self, definition, name="p", pattern="^q$", kind="policies", **fields):
        fields = {key.replace("_", "-"): value for key, value in fields.items()}
        self.api.put(f"{kind}/{{v}}/{name}", {"pattern": pattern, "definition": definition, **fields})

    def definitions(self):
        """The vhost's export, in an order that can be compared."""
        return in_order(self.api.get("definitions/{v}"))

    def everything(self):
        return in_order(self.api.get("definitions"))

    def settled(self, condition):
        return until(condition, LAG_S)

    def expect(self, path, **fields):
        """Waits for an object to have these values, as RabbitMQ's statistics lag; gives the object."""
        seen = {}

        def matches():
            seen.clear()
            seen.update(self.api.send("GET", path).json())
            return pick(seen, *fields) == tuple(fields.values())

        try:
            self.settled(matches)
        except AssertionError:
            raise AssertionError(f"{path} has {dict(zip(fields, pick(seen, *fields)))}, not {fields}") from None
        return seen

    def clean_up(self):
        self.disconnect()
        for path in self.made:
            assert self.api.status("DELETE", path) in (204, 404)


def in_order(definitions):
    def key(entry):
        return json.dumps(entry, sort_keys=True)

    return {kind: sorted(value, key=key) if isinstance(value, list) else value for kind, value in definitions.items()}
