"""Fixtures for black-box cases against shardmq processes, or against the broker at AMQP_URL."""

import contextlib
import os
import shutil

import pytest

pytest.register_assert_rewrite("client", "cluster", "ledger", "manage", "management", "server", "storage", "wire")

from browser import Console, chromium  # noqa: E402
from client import Broker  # noqa: E402
from cluster import CLUSTER_CASE_S, LOCAL, SETTLE_S, Cluster  # noqa: E402
from manage import Commands  # noqa: E402
from management import CASE_S, SHARDS, Site  # noqa: E402
from sandbox import FORBIDS_IO_URING, IO_URING, refusing  # noqa: E402
from server import BINARY, Server  # noqa: E402
from storage import StoringBroker  # noqa: E402
from waiting import CASE_LIMIT_S, time_limit  # noqa: E402

AMQP_URL = os.environ.get("AMQP_URL")
MANAGEMENT_URL = os.environ.get("MANAGEMENT_URL")
ALL_SHAPES = bool(os.environ.get("ALL_SHAPES"))
SHARD_COUNTS = 1, 4
CLUSTER = "cluster"
BALLAST = 2  # idle queues on the node that the cases connect to, so that their first few queues go to other nodes


def pytest_sessionstart():
    if not AMQP_URL and not BINARY.is_file():
        raise pytest.UsageError(f"{BINARY} is missing: use tests/interop/run, or set SHARDMQ_BIN or AMQP_URL")
    if FORBIDS_IO_URING:
        refusing(*IO_URING).load()


def is_needless_shape(item):
    """Whether the case's marks say that its one-shard or cluster run would add nothing to its run at 4 shards."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("shared_servers") == CLUSTER:
        return bool(item.get_closest_marker("no_cluster_run"))
    if 1 in (parameters.get("shared_servers"), parameters.get("shards")):
        return not item.get_closest_marker("one_shard_too")
    return False


def pytest_collection_modifyitems(config, items):
    if not ALL_SHAPES:
        config.hook.pytest_deselected(items=[item for item in items if is_needless_shape(item)])
        items[:] = [item for item in items if not is_needless_shape(item)]


def pytest_runtest_setup(item):
    if AMQP_URL and (mark := item.get_closest_marker("shardmq_only")):
        pytest.skip(f"shardmq only: {mark.args[0]}")


def has_cluster(request):
    shares_one = "shared_servers" in request.fixturenames and len(request.getfixturevalue("shared_servers")) > 1
    return shares_one or "new_cluster" in request.fixturenames


@pytest.fixture
def case_limit(request, monkeypatch):
    mark = request.node.get_closest_marker("time_limit")
    usual = CASE_S if {"site", "new_site"} & set(request.fixturenames) else CASE_LIMIT_S
    limit = mark.args[0] if mark else usual
    if has_cluster(request):
        limit = max(limit, CLUSTER_CASE_S)
        for module in "waiting", "wire":
            monkeypatch.setattr(f"{module}.WAIT_S", SETTLE_S)
    with time_limit(limit):
        yield


@pytest.fixture(
    scope="session",
    params=[None] if AMQP_URL else SHARD_COUNTS,
    ids=lambda count: f"shards{count}" if count else "external",
)
def shards(request):
    return request.param


@pytest.fixture(
    scope="session",
    params=[None] if AMQP_URL else [*SHARD_COUNTS, CLUSTER],
    ids=lambda shape: {None: "external", CLUSTER: CLUSTER}.get(shape, f"shards{shape}"),
)
def shared_servers(request, tmp_path_factory):
    """The processes that all `broker` cases of one shape use. They connect to the last. With AMQP_URL there is none."""
    # At this level no line is left out of the log, however many cases have come before.
    env = {"RUST_LOG": "info,shardmq::protocol=debug"}
    if AMQP_URL:
        yield []
    elif request.param == CLUSTER:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), env=env)
        try:
            last = cluster.start().broker(3)
            for _ in range(BALLAST):
                last.queue(LOCAL)
            last.disconnect()
            yield list(cluster)
        finally:
            cluster.finish()
    else:
        server = Server(tmp_path_factory.mktemp("data"), request.param, env=env).start()
        yield [server]
        server.stop()


@pytest.fixture
def broker(request, shared_servers, case_limit):
    instance = Broker(AMQP_URL) if AMQP_URL else Broker(shared_servers[-1].url, shared_servers[-1])
    yield instance
    try:
        with time_limit():
            instance.clean_up()
    finally:
        for server in shared_servers:
            try:
                server.check_alive()
            except AssertionError:
                request.session.shouldfail = "the broker died or panicked"
                raise


def remove_reserves(folder):
    """Data folders outlive the run, and their reserves would add up to tens of gigabytes."""
    for reserve in list(folder.glob("**/reserve")):
        shutil.rmtree(reserve, ignore_errors=True)


@pytest.fixture
def new_server(tmp_path_factory, case_limit):
    """Makes a `Server`, not yet started, for this case alone. One left running must exit with 0."""
    if AMQP_URL:
        pytest.skip("needs a shardmq process of its own")
    with contextlib.ExitStack() as servers:

        def make(**options):
            server = Server(tmp_path_factory.mktemp("data"), **options)
            servers.callback(remove_reserves, server.data_dir)
            servers.callback(server.finish)
            return server

        yield make


@pytest.fixture
def own_broker(new_server, shards):
    """Like `broker`, on a process that the case may stop or disturb: `own_broker.server`."""
    server = new_server(shards=shards).start()
    instance = Broker(server.url, server)
    yield instance
    instance.disconnect()


@pytest.fixture
def new_broker(new_server):
    """Starts a process with these flags, and gives a `StoringBroker` on it."""
    with contextlib.ExitStack() as brokers:

        def make(*flags, shards=2):
            instance = StoringBroker(new_server(shards=shards, flags=flags).start())
            brokers.callback(instance.disconnect)
            return instance

        yield make


@pytest.fixture(scope="session")
def managed_server(tmp_path_factory):
    """The process that all `site` cases use; None with AMQP_URL."""
    if AMQP_URL:
        yield None
        return
    server = Server(tmp_path_factory.mktemp("data"), SHARDS).start()
    yield server
    server.stop()


@pytest.fixture
def site(managed_server, case_limit):
    """A new vhost, reached over AMQP and over HTTP."""
    if AMQP_URL and not MANAGEMENT_URL:
        pytest.skip("needs MANAGEMENT_URL")
    instance = Site(managed_server, AMQP_URL, MANAGEMENT_URL)
    yield instance
    if managed_server:
        managed_server.check_alive()
    with time_limit(CASE_S):
        instance.clean_up()


@pytest.fixture
def new_site(new_server):
    """Starts a process with these flags, and gives a `Site` on it."""
    with contextlib.ExitStack() as sites:

        def make(*flags):
            instance = Site(new_server(shards=SHARDS, flags=flags).start())
            sites.callback(instance.disconnect)
            return instance

        yield make


@pytest.fixture
def new_cluster(tmp_path_factory, case_limit):
    """Makes a `Cluster`, not yet started, for this case alone."""
    if AMQP_URL:
        pytest.skip("needs shardmq processes of its own")
    with contextlib.ExitStack() as clusters:

        def make(size=3, **options):
            instance = Cluster(tmp_path_factory.mktemp("cluster"), size, **options)
            clusters.callback(remove_reserves, instance.folder)
            clusters.callback(instance.finish)
            clusters.callback(lambda: print(instance.tails()))  # pytest shows it if the case has failed
            return instance

        yield make


@pytest.fixture
def cluster(new_cluster):
    """Three running nodes, for this case alone."""
    return new_cluster().start()


@pytest.fixture(params=["stop", "kill"])
def ending(request):
    """Runs the case once with a clean stop and once with SIGKILL."""
    return request.param


@pytest.fixture
def managed(new_broker):
    """A broker of the case's own, with pika as the witness of what the commands do."""
    return new_broker(shards=4)


@pytest.fixture
def shardmq(managed):
    """Runs the management commands on `managed`."""
    return Commands(managed.server.http_url)


@pytest.fixture(scope="module")
def tab():
    """One for all cases of a file, as opening a tab takes longer than starting a broker."""
    with chromium() as browser:
        yield Console(browser.new_context())


@pytest.fixture
def console(tab):
    """The tab, which must see no fault. A file may wrap this in a fixture of the same name that logs in."""
    tab.faults.clear()
    yield tab
    tab.page.unroute_all()
    assert tab.faults == []
