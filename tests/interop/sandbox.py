"""Hosts that refuse something: seccomp filters, and commands that start the broker with less."""

import contextlib
import ctypes
import errno
import functools
import os
import subprocess

import pytest

IO_URING = "io_uring_setup", "io_uring_enter", "io_uring_register"  # Docker's default profile answers these with EPERM
KILL_PROCESS, ERRNO, ALLOW = 0x8000_0000, 0x0005_0000, 0x7FFF_0000
FORBIDS_IO_URING = bool(os.environ.get("FORBID_IO_URING"))
DRIVER = "epoll" if FORBIDS_IO_URING else "io-uring"  # of a broker with the default settings


class Filter:
    """A seccomp filter, built by the library that container runtimes and systemd use."""

    def __init__(self, default):
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._rules = ctypes.c_void_p(self._library.seccomp_init(default))

    def add(self, action, call, *conditions):
        if (number := self._library.seccomp_syscall_resolve_name(call.encode())) >= 0:
            added = self._library.seccomp_rule_add_array(
                self._rules, action, number, len(conditions), *conditions, None
            )
            assert added == 0

    def load(self):
        """Confines this thread, and whatever it starts, for good."""
        assert self._library.seccomp_load(self._rules) == 0

    @contextlib.contextmanager
    def on_children(self):
        """Confines each process that is started inside."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess, "Popen", functools.partial(subprocess.Popen, preexec_fn=self.load))
            yield


def refusing(*calls):
    rules = Filter(ALLOW)
    for call in calls:
        rules.add(ERRNO | errno.EPERM, call)
    return rules


def run_under(server, *wrapper):
    server.command = lambda: [*wrapper, *type(server).command(server)]
