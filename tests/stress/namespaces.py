"""A cluster whose nodes each have a network namespace, and reach each other only through `forwarder.c`.

Clients stay in the namespace of the test, and have a direct link to each node.
"""

import contextlib
import subprocess
from collections.abc import Iterable
from pathlib import Path

from cluster import Cluster, Node
from management import Api

IDS = 1, 2, 3
LOGIN = "stress", "a password for tests"  # guest may log in only from loopback


def ip(commands: str, prefix: Iterable[str] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


def start_helper(*command: object) -> subprocess.Popen:
    """The program must print a line once it is ready, and end with its standard input."""
    process = subprocess.Popen([str(it) for it in command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert process.stdout.readline(), f"{command[0]} has failed"
    return process


class NamespacedNode(Node):
    enter: list[str]

    def command(self) -> list[object]:
        return [*self.enter, *super().command()]

    @property
    def urls(self) -> list[str]:
        return [f"amqp://{LOGIN[0]}:{LOGIN[1].replace(' ', '%20')}@{self.ready['listen']}/%2F"]


class NamespacedCluster(Cluster):
    """Each packet between two nodes takes `delay_ms`, or is lost."""

    def __init__(self, folder: Path, delay_ms: float, loss_percent: float, **options: object) -> None:
        routes = Path("/proc/net/route").read_text().splitlines()[1:]
        assert not routes, "this needs a network namespace of its own, so start it with tests/stress/run"
        program = folder / "forwarder"
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("forwarder.c")], check=True)
        ip("link set lo up")
        with contextlib.ExitStack() as stack:
            self._forwarder = start_helper(program, len(IDS), round(delay_ms * 1000), round(loss_percent * 10_000))
            stack.enter_context(self._forwarder)
            self._enter = {id: self._make_namespace(id, stack) for id in IDS}
            env = {"SHARDMQ_DEFAULT_USER": LOGIN[0], "SHARDMQ_DEFAULT_PASSWORD": LOGIN[1]}
            super().__init__(folder, size=len(IDS), env=env, **options)
            self._network = stack.pop_all()

    def _make_namespace(self, id: int, stack: contextlib.ExitStack) -> list[str]:
        """Gives the words that start a command in it."""
        holder = stack.enter_context(start_helper("unshare", "--net", "sh", "-c", "echo ready; exec cat"))
        enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        ip(f"link add node{id} type veth peer name clients netns {holder.pid}")
        stack.callback(ip, f"link delete node{id}")
        ip(f"link set peer{id} netns {holder.pid}\n address add 10.1.{id}.1/24 dev node{id}\n link set node{id} up")
        ip(f"address add 10.1.{id}.2/24 dev clients\n link set clients up\n link set lo up", enter)
        # The device's queue holds a whole burst, so that only the forwarder loses packets.
        ip(f"address add 10.0.0.{id}/24 dev peer{id}\n link set peer{id} txqueuelen 10000 up", enter)
        return enter

    def address(self, id: int) -> str:
        return f"10.0.0.{id}:25672"

    def outsider(self, id: int, peers: Iterable[int] | None = None) -> Node:
        folder = self.folder / f"data{id}"
        folder.mkdir()
        addresses, shards = {peer: self.address(peer) for peer in IDS}, self.shards[(id - 1) % len(self.shards)]
        ports = {"listen": [f"10.1.{id}.2:0"], "http": f"10.1.{id}.2:0"}
        node = NamespacedNode(folder, id, addresses, self.secret_file, shards=shards, **ports, **self.options)
        node.enter = self._enter[id]
        self._processes.append(node)
        return node

    def api(self) -> Api:
        return Api(next(node for node in self if node.running).http_url, LOGIN)

    def partition(self, *ids: int, how: str = "stall") -> None:
        """Drops every packet to or from one node."""
        assert len(ids) == 1 and how == "stall"
        self._forwarder.stdin.write(bytes(ids))

    def open_proxies(self) -> None:
        self._forwarder.stdin.write(b"\0")

    def finish(self) -> None:
        with self._network:
            super().finish()
