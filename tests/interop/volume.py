"""A small file system for a data folder, and other programs that fill it."""

import contextlib
import errno
import os
import subprocess
import threading
from pathlib import Path

import pytest

MIB = 1 << 20


class Volume:
    """A tmpfs in a mount namespace of its own. It outlives brokers, and any process reaches it by `path`."""

    def __init__(self, mount_point, size):
        script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            self._holder.communicate()
            pytest.skip("needs a mount namespace")
        self.path = Path(f"/proc/{self._holder.pid}/root{mount_point}")
        self.data_dir = self.path / "data"
        self._filler = os.open(self.path / "filler", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def free(self):
        usage = os.statvfs(self.path)
        return usage.f_bavail * usage.f_frsize

    def used_by_broker(self):
        """The blocks of all the broker's files, which it may be removing meanwhile."""
        total = 0
        for path in self.data_dir.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    def fill(self, leaving=0):
        try:
            while (excess := self.free() - leaving) > 0:
                os.write(self._filler, bytes(min(excess, MIB)))
        except OSError as error:
            assert error.errno == errno.ENOSPC

    def unfill(self):
        os.ftruncate(self._filler, 0)

    @contextlib.contextmanager
    def kept_full(self):
        """Takes every byte that is freed meanwhile, within a millisecond or so."""
        is_over = threading.Event()

        def keep_filling():
            while not is_over.wait(0.001):
                self.fill()

        self.fill()
        (thread := threading.Thread(target=keep_filling)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def close(self):
        os.close(self._filler)
        self._holder.communicate()
