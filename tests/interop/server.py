"""A shardmq process: starting it, reading its log, and ending it."""

import json
import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

from waiting import until

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("SHARDMQ_BIN", REPOSITORY / "target/debug/shardmq"))
ANY_PORT = "127.0.0.1:0"
START_S = 10  # longest wait for the ready line
STOP_S = 10  # longest wait for the process to end


class Server:
    """Runs `shardmq serve` on one data folder, as many times as `start` is called.

    The attributes that the constructor sets may be changed between starts. With `shards=None`
    or `http=None` that flag is left out. Each start gets new ports and an empty log.
    """

    def __init__(self, data_dir, shards=1, listen=(ANY_PORT,), flags=(), env=None, log_format="json", http=ANY_PORT):
        self.binary = BINARY
        self.data_dir = data_dir
        self.shards = shards
        self.listen = listen
        self.http = http
        self.flags = flags
        self.env = env or {}
        self.log_format = log_format
        self.process = None
        self.ended = True  # by the case, or with its knowledge
        self.ready = None  # the ready line
        self.lines = []  # everything on stderr
        self.log = []  # the lines that are JSON objects, parsed

    def command(self):
        command = [self.binary, "serve", "--data-dir", self.data_dir, "--log-format", self.log_format]
        for address in self.listen:
            command += ["--listen", address]
        if self.shards is not None:
            command += ["--shards", str(self.shards)]
        if self.http is not None:
            command += ["--http", self.http]
        return [*command, *self.flags]

    def spawn(self):
        """Starts the process without waiting for it to be ready."""
        assert not self.running, "the broker is already running"
        self.ended, self.ready, self.lines, self.log = False, None, [], []
        self.process = subprocess.Popen(
            self.command(),
            env={**os.environ, "RUST_LOG": "info", **self.env},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        return self

    def start(self):
        self.spawn()
        try:
            self.ready = self.wait_for_log(seconds=START_S, message="ready")
        except BaseException:
            self.kill()
            raise
        return self

    def check_refusal_to_start(self, *words):
        assert self.spawn().wait() > 0
        for word in words:
            assert word in self.output
        assert not any(entry.get("message") == "ready" for entry in self.log)

    def _read_log(self):
        with self.process.stderr as stream:
            for line in stream:
                self.lines.append(line.rstrip("\n"))
                try:
                    entry = json.loads(line)
                except ValueError:
                    continue
                if isinstance(entry, dict):
                    self.log.append(entry)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def urls(self):
        return [f"amqp://guest:guest@{address.strip()}/%2F" for address in self.ready["listen"].split(",")]

    @property
    def url(self):
        return self.urls[0]

    @property
    def http_url(self):
        return f"http://{self.ready['http']}"

    @property
    def output(self):
        return "\n".join(self.lines)

    def tail(self):
        for at, line in enumerate(self.lines):
            if "panicked at" in line:
                return "\n".join(["the broker's log has:", *self.lines[max(at - 5, 0) : at + 30]])
        return "\n".join(["the broker's log ends with:", *self.lines[-20:]])

    def wait_for_log(self, start=0, seconds=START_S, **fields):
        """Gives the first log entry, from number `start` on, that has these fields."""

        def find():
            ended = not self._reader.is_alive()
            found = next((entry for entry in self.log[start:] if fields.items() <= entry.items()), None)
            assert found or not ended, "the broker ended"
            return found

        try:
            return until(find, seconds)
        except AssertionError as error:
            raise AssertionError(f"no log line with {fields}: {error}; {self.tail()}") from None

    def virtual_bytes(self):
        """Counts memory that is allocated but not yet touched, too."""
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[0]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def limit_file_size(self, size=resource.RLIM_INFINITY):
        """Makes every write beyond this offset fail, as on a full disk; without a size, ends that."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def check_alive(self):
        assert self.running, f"the broker died with status {self.process.returncode}; {self.tail()}"
        self._check_no_panic()

    def _check_no_panic(self):
        """One thread can panic while the process lives on."""
        assert "panicked at" not in self.output, f"the broker panicked; {self.tail()}"

    def wait(self):
        """Waits for the process to end and its log to be read; gives the exit status."""
        try:
            status = self.process.wait(STOP_S)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the broker did not end within {STOP_S} s; {self.tail()}") from None
        finally:
            self.kill()
        self._check_no_panic()
        return status

    def stop(self, how=signal.SIGTERM):
        """Shuts the broker down, and fails unless it was alive until now and exits with 0."""
        was_running = self.running
        self.process.send_signal(how)
        status = self.wait()
        assert was_running, f"the broker died with status {status}; {self.tail()}"
        assert status == 0, f"the broker exited with status {status}; {self.tail()}"

    def kill(self):
        """Ends the process as a crash would, with SIGKILL."""
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.ended = True

    def restart(self):
        self.stop()
        return self.start()

    def finish(self):
        """Stops the broker, unless the case has already ended it or waited for its end."""
        if not self.ended:
            self.stop()
