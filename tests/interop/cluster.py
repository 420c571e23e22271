"""The object behind the `new_cluster` fixture: shardmq processes that form a cluster, and the faults they suffer."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket

import pika

from management import Api
from proxy import Proxy
from server import Server
from storage import DataFolder, StoringBroker
from waiting import time_limit, until
from wire import PROTOCOL_HEADER, Wire

CLUSTER_CASE_S = 120  # a case with a cluster that hangs fails after this long
SETTLE_S = 30  # longest wait for a cluster to form, elect a leader or catch up
PATIENT = "20s"  # a --peer-timeout that busy cores never reach; the end of a process is still noticed at once
WATCHFUL = "2s"  # one for the cases in which silence must be noticed
SHARD_COUNTS = 2, 1, 3  # of nodes 1, 2, 3, and so on around
BASE_PORT = 21000  # below the ports that the kernel hands out; node N listens on this plus N
SECRET = "a secret that is long enough"
CUT_OFF = "cut off from the catalog's leader"  # in the log
LOCAL = {"x-queue-leader-locator": "client-local"}  # the queue, or its first leader, is on the declaring node


def reserve_host():
    """Gives a socket on a loopback address, which no other cluster takes while the socket is open."""
    while True:
        host = "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))
        with contextlib.suppress(OSError):
            return socket.create_server((host, BASE_PORT))


class Node(Server):
    """A `Server` whose cluster settings are attributes, too. With `id=None` it runs on its own."""

    def __init__(self, data_dir, id, peers, secret_file, peer_timeout, **options):
        super().__init__(data_dir, **options)
        self.id = id
        self.peers = peers  # {id: "host:port"}
        self.secret_file = secret_file
        self.peer_timeout = peer_timeout  # None leaves the flag out

    def command(self):
        command = super().command()
        if self.id is not None:
            peers = ",".join(f"{id}={address}" for id, address in self.peers.items())
            command += ["--node-id", str(self.id), "--peers", peers, "--cluster-secret-file", self.secret_file]
            command += ["--peer-timeout", self.peer_timeout] if self.peer_timeout else []
        return command

    @property
    def folder(self):
        return DataFolder(self.data_dir)

    @property
    def joined(self):
        return any(entry.get("message") == "joined the cluster" for entry in self.log)

    def links(self):
        """The ids of the nodes with which it has a link now."""
        news = "linked with a peer", "lost the link with a peer"
        latest = {entry["node"]: entry["message"] for entry in self.log if entry.get("message") in news}
        return {id for id, message in latest.items() if message == news[0]}

    def wait_until_lease_ends(self, wire):
        """A shard notices only when it has input, which `wire` gives it."""

        def has_ended():
            wire.barrier()
            return "the lease on the catalog has run out" in self.output

        until(has_ended, SETTLE_S)

    def wait_until_joined(self):
        self.ready = self.wait_for_log(seconds=SETTLE_S, message="ready")
        self.wait_for_log(seconds=SETTLE_S, message="joined the cluster")
        return self

    def wait_for_cause(self, *words):
        """Waits for the log to say, in these words, why there is no link with a peer."""

        def find():
            causes = [entry["cause"] for entry in self.log if entry.get("message") == "no link with a peer"]
            return any(all(word in cause for word in words) for cause in causes)

        until(find, SETTLE_S)

    def waiting_wire(self):
        """A connection that has sent the protocol header, which the node answers once it has joined."""
        wire = Wire(pika.URLParameters(self.url), handshake=False)
        wire.outgoing += PROTOCOL_HEADER
        wire.flush()
        return wire

    def holds(self, body):
        """Whether a journal or segment has it. Files may come and go meanwhile."""
        for path in self.folder.files("journal/*") + self.folder.files("segments/*"):
            with contextlib.suppress(FileNotFoundError):
                if body in path.read_bytes():
                    return True
        return False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)  # until then, some threads run on

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def wipe(self):
        assert not self.running
        shutil.rmtree(self.data_dir)
        self.data_dir.mkdir()


class Cluster:
    """Nodes 1 to `size`, not yet started: `cluster[2]` is a `Node`. Methods that take ids act on all nodes without any.

    With `proxied`, each node reaches each other one through a `Proxy`, so that `partition` works.
    """

    def __init__(self, folder, size=3, flags=(), peer_timeout=PATIENT, proxied=False, shards=SHARD_COUNTS, env=None):
        self.folder, self.proxied, self.shards = folder, proxied, shards
        self.options = {"flags": flags, "peer_timeout": peer_timeout, "env": env}
        self._reservation = reserve_host()
        self.host = self._reservation.getsockname()[0]
        self.secret_file = folder / "secret"
        self.secret_file.write_text(SECRET)
        self.nodes, self.proxies, self._processes, self._brokers = {}, {}, [], []
        for id in range(1, size + 1):
            self.add(id, peers=range(1, size + 1))

    def __getitem__(self, id):
        return self.nodes[id]

    def __iter__(self):
        return iter(self.nodes.values())

    def others(self, *ids):
        return [id for id in self.nodes if id not in ids]

    def address(self, id):
        """Where this node listens for its peers."""
        return f"{self.host}:{BASE_PORT + id}"

    def _route(self, caller, called):
        if not self.proxied or caller == called:
            return self.address(called)
        if (caller, called) not in self.proxies:
            self.proxies[caller, called] = Proxy((self.host, BASE_PORT + called))
        return "{}:{}".format(*self.proxies[caller, called].address)

    def outsider(self, id, peers=None):
        """Gives a `Node` with an empty folder, not yet started, that is not counted among the nodes."""
        folder = self.folder / f"data{len(self._processes) + 1}"
        folder.mkdir()
        peers = {peer: self._route(id, peer) for peer in sorted({id, *(peers or self.nodes)})}
        shards = self.shards[(id - 1) % len(self.shards)]
        self._processes.append(Node(folder, id, peers, self.secret_file, shards=shards, **self.options))
        return self._processes[-1]

    def add(self, id, peers=None):
        """Gives a further `Node`, not yet started. It names all the others; their flags stay as they are."""
        self.nodes[id] = self.outsider(id, peers)
        return self.nodes[id]

    def use_tls(self, node, ca, host=None, trusted=None):
        """Gives the node a certificate from this `trustme` authority."""
        own, authorities = (self.folder / f"{node.data_dir.name}-{name}.pem" for name in ("own", "ca"))
        ca.issue_cert(host or self.host).private_key_and_cert_chain_pem.write_to_path(own)
        (trusted or ca).cert_pem.write_to_path(authorities)
        node.flags = "--cluster-tls-cert", own, "--cluster-tls-key", own, "--cluster-tls-ca", authorities

    def _chosen(self, ids):
        return [self.nodes[id] for id in ids or self.nodes]

    def start(self, *ids):
        """Waits until each has joined, and has a link with every node that runs.

        Joining takes a majority, and at the first start all nodes.
        """
        for node in [node.spawn() for node in self._chosen(ids)]:
            node.wait_until_joined()
        self._wait_for_links(ids)
        return self

    def _wait_for_links(self, ids=()):
        up = [id for id, node in self.nodes.items() if not node.ended]
        pairs = [pair for pair in itertools.permutations(up, 2) if not ids or set(pair) & set(ids)]
        until(lambda: all(other in self[one].links() for one, other in pairs), SETTLE_S)

    def stop(self, *ids):
        for node in self._chosen(ids):
            self._disconnect(node)
            node.stop()

    def kill(self, *ids):
        """All at the same moment."""
        for node in self._chosen(ids):
            node.check_alive()
        for node in self._chosen(ids):
            node.process.kill()
        for node in self._chosen(ids):
            node.wait()
            self._disconnect(node)

    def restart(self, *ids):
        self.stop(*ids)
        return self.start(*ids)

    def partition(self, *ids, how="reset"):
        """Parts these nodes from the others; `how` is "reset" or "stall"."""
        for one, other in itertools.product(ids, self.others(*ids)):
            self.sever(one, other, how)

    def sever(self, one, other, how="reset"):
        for pair in (one, other), (other, one):
            getattr(self.proxies[pair], how)()

    def heal(self):
        """Waits for every link, as they come back one by one and a node catches up over the first."""
        self.open_proxies()
        self._wait_for_links()

    def open_proxies(self):
        for proxy in self.proxies.values():
            proxy.heal()

    def broker(self, id):
        """Gives a new `StoringBroker` on this node. It is of no use once the node has ended."""
        self._brokers.append(StoringBroker(self.nodes[id]))
        return self._brokers[-1]

    def brokers(self):
        return [self.broker(id) for id in self.nodes]

    def api(self):
        return Api(next(node for node in self if node.running).http_url)

    def wait_until_replicated(self, queue, count=3):
        """Until this many replicas vote and are up, and no other is left."""
        api = self.api()

        def is_whole():
            state = api.get(f"queues/%2F/{queue}")
            return len(state["online"]) == len(state["members"]) == count

        until(is_whole, SETTLE_S)

    def force_to_lead(self, id, queue):
        """Leaves two of three nodes up, of which only this one has the new message b"last". Gives the other."""
        witness, heir = self.others(id)
        self.wait_until_replicated(queue)
        self.kill(heir)
        self.broker(witness).store([queue], [b"last"])
        self.kill(witness)
        return self.start(heir).broker(heir)

    def _disconnect(self, node):
        for broker in [broker for broker in self._brokers if broker.server is node]:
            self._brokers.remove(broker)
            broker.disconnect()

    def check_alive(self):
        for node in self:
            node.check_alive()

    def tails(self):
        return "\n".join(f"node {node.id}: {node.tail()}" for node in self._processes)

    def finish(self):
        """Each process that was left running must exit with 0."""
        self.open_proxies()
        with contextlib.ExitStack() as steps:
            steps.callback(self._reservation.close)
            for proxy in self.proxies.values():
                steps.callback(proxy.close)
            for node in self._processes:
                steps.callback(node.finish)
                if node.running:
                    node.thaw()
            with time_limit():
                for node in self._processes:
                    self._disconnect(node)
