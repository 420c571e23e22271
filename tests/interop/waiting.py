"""How long cases wait, and the ways in which they do."""

import contextlib
import signal
import time

import pytest

CASE_LIMIT_S = 30  # a case that hangs fails after this long; on a busy disk, one with five starts can take 10 s
WAIT_S = 3  # longest wait for something that must happen
HANG_UP_S = 6  # longest wait for a socket to close: RabbitMQ holds a refused one for 3 s first
QUIET_S = 0.15  # how long to watch for something that must not happen


def until(condition, seconds=None):
    """Polls `condition` and gives its first true result."""
    deadline = time.monotonic() + (seconds or WAIT_S)
    while not (result := condition()):
        assert time.monotonic() < deadline, "did not happen in time"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def time_limit(seconds=CASE_LIMIT_S):
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"not done after {seconds} s"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
