"""A real Celery worker, on a classic and on a quorum queue."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from celery_tasks import make_app
from client import Broker
from conftest import AMQP_URL
from server import Server
from waiting import until

RESULT_S = 20  # longest wait for a worker to start or for a result

pytestmark = [pytest.mark.time_limit(45), pytest.mark.usefixtures("case_limit")]


class Site:
    """An application, its queue and its one worker."""

    def __init__(self, url, kind, folder):
        self.broker = Broker(url)
        self.kind = kind
        self.queue = self.broker.name()
        self.broker.names["exchange"] += [self.queue, f"{self.queue}.pidbox", f"reply.{self.queue}.pidbox"]
        self.settings = {"url": url, "queue": self.queue, "kind": kind}
        self.app = make_app(**self.settings)
        self.log = folder / "worker.log"
        self.worker = None

    def start_worker(self):
        options = ["--concurrency=1", "--task-events", "--without-mingle", "--loglevel=INFO"]
        with self.log.open("w") as log:
            self.worker = subprocess.Popen(
                [sys.executable, "-B", "-m", "celery", "--app=celery_tasks:worker_app", "worker", *options],
                cwd=Path(__file__).parent,
                env={**os.environ, "WORKER_SETTINGS": json.dumps(self.settings)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        until(lambda: " ready." in self.log.read_text() or self.worker.poll() is not None, RESULT_S)
        assert self.worker.poll() is None

    def kill_worker(self):
        """Kills the worker and its pool process at once."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.worker.pid, signal.SIGKILL)
        self.worker.wait()

    def send(self, task, *arguments, **options):
        return self.app.tasks[task].apply_async(arguments, **options)

    def occupy_worker(self, folder):
        result = self.send("hold", str(folder))
        until((folder / "started").exists, RESULT_S)
        return result


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if AMQP_URL:
        yield AMQP_URL
        return
    server = Server(tmp_path_factory.mktemp("data"), shards=4).start()
    yield server.url
    server.stop()


@pytest.fixture(scope="module", params=["classic", "quorum"])
def running_site(request, url, tmp_path_factory):
    site = Site(url, request.param, tmp_path_factory.mktemp("celery"))
    with contextlib.ExitStack() as ending:
        ending.callback(site.broker.clean_up)
        ending.callback(site.app.close)
        ending.callback(site.kill_worker)
        ending.callback(lambda: print(site.log.read_text()))
        site.start_worker()
        yield site


@pytest.fixture
def site(running_site):
    """Celery hides a broker's errors by reconnecting, so its log is checked too."""
    yield running_site
    log = running_site.log.read_text()
    print(log)
    for trouble in "Connection to broker lost", "amqp.exceptions", "CRITICAL":
        assert trouble not in log


def test_tasks_give_their_results(site):
    values = [*range(50), "ünïcode", "x" * 500_000]
    results = [site.send("echo", value) for value in values]
    assert [result.get(RESULT_S) for result in results] == values


def test_a_task_s_exception_reaches_the_caller(site):
    with pytest.raises(ValueError, match="out of stock"):
        site.send("fail", "out of stock").get(RESULT_S)


def test_countdown_delays_a_task_and_lets_others_pass(site):
    """On a quorum queue, 3 s is a path through two of Celery's delay queues."""
    sent = time.time()
    late, prompt = site.send("clock", countdown=3), site.send("clock")
    assert prompt.get(RESULT_S) < late.get(RESULT_S)
    assert late.get(RESULT_S) - sent > 2.9


def test_a_task_is_retried(site):
    assert site.send("flaky", [0, 1, 1]).get(RESULT_S) == 3


def test_a_high_priority_overtakes(site, tmp_path):
    held = site.occupy_worker(tmp_path)
    low = [site.send("clock", priority=1) for _ in range(5)]
    high = site.send("clock", priority=9)
    (tmp_path / "release").touch()
    held.get(RESULT_S)
    times = [result.get(RESULT_S) for result in low]
    assert times == sorted(times)
    assert high.get(RESULT_S) < times[2]  # the worker may have prefetched some


def test_the_worker_answers_remote_control(site):
    replies = site.app.control.ping(timeout=RESULT_S, limit=1)
    assert [list(reply.values()) for reply in replies] == [[{"ok": "pong"}]]


def test_the_task_of_a_killed_worker_runs_again(site, tmp_path):
    result = site.occupy_worker(tmp_path)
    site.kill_worker()
    until(lambda: site.broker.ready(site.queue) == 1, RESULT_S)
    (tmp_path / "release").touch()
    site.start_worker()
    assert result.get(RESULT_S) == {"redelivered": True}
