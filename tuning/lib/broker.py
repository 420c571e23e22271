"""A shardmq process on loopback, and what it costs."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .command import Failure
from .wire import TIMEOUT_S


@dataclass
class Broker:
    pid: int
    address: str
    http_address: str
    ready_seconds: float

    def cpu_seconds(self) -> float:
        # This is the clock of clock_getcpuclockid(3). /proc/PID/stat counts only in hundredths of a second.
        return time.clock_gettime(~self.pid << 3 | 2)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def peak_resident_bytes(self) -> int:
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kibibytes) * 1024

    def fetch(self, path: str) -> bytes:
        return self._request("GET", path, None)

    def put(self, path: str, body: object) -> None:
        self._request("PUT", path, json.dumps(body).encode())

    def _request(self, method: str, path: str, body: bytes | None) -> bytes:
        url = f"http://{self.http_address}{path}"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)
        passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
        passwords.add_password(None, url, "guest", "guest", is_authenticated=True)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPBasicAuthHandler(passwords)
        with urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT_S) as response:
            return bytes(response.read())


def data_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="shardmq-")


@contextlib.contextmanager
def serve(binary: str, shards: int, cpus: Sequence[int], folder: str | None = None) -> Iterator[Broker]:
    """Runs a broker, by default in a new folder under TMPDIR. Other settings come from the SHARDMQ_* variables."""
    with contextlib.ExitStack() as stack:
        command = [binary, "serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--log-format", "json"]
        command += ["--shards", str(shards), "--cpus", ",".join(map(str, cpus))]
        command += ["--data-dir", folder or stack.enter_context(data_folder())]
        with affinity(cpus):
            start = time.perf_counter()
            process = subprocess.Popen(command, stderr=subprocess.PIPE, env={**os.environ, "RUST_LOG": "info"})
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert process.stderr
        log = b""
        for line in process.stderr:
            if b'"message":"ready"' in line:
                break
            log += line
        else:
            raise Failure(f"the broker did not start:\n{log.decode(errors='replace').strip()}")
        ready_seconds, ready = time.perf_counter() - start, json.loads(line)
        # A full pipe would stop the broker.
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield Broker(process.pid, ready["listen"], ready["http"], ready_seconds)


@contextlib.contextmanager
def affinity(cpus: Sequence[int]) -> Iterator[None]:
    """Sets the CPU affinity for a block. Processes started in the block inherit it, with all their threads."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
