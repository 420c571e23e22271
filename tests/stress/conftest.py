"""Fixtures for the slow suites, which build on the helpers in tests/interop."""

import contextlib
import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("ledger", "rig", "server", "streams", "wire")

import server  # noqa: E402
import wire  # noqa: E402
from rig import Rig  # noqa: E402
from streams import PATIENCE_S  # noqa: E402
from waiting import time_limit  # noqa: E402

CASE_LIMIT_S = 600


def pytest_configure() -> None:
    wire.WAIT_S = server.START_S = PATIENCE_S
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))


@pytest.fixture
def new_rig(request: pytest.FixtureRequest) -> Iterator[Callable[..., Rig]]:
    """Starts a broker with a data folder of its own. Both are gone after the case."""
    mark = request.node.get_closest_marker("time_limit")
    with contextlib.ExitStack() as stack, time_limit(mark.args[0] if mark else CASE_LIMIT_S):

        def make(kind: type[Rig] = Rig, **options: object) -> Rig:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmq-")))
            return stack.enter_context(contextlib.closing(kind(folder, **options)))

        yield make
