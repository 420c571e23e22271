"""A loopback TCP proxy that can break the path between two nodes."""

import contextlib
import socket
import struct
import threading

RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Proxy:
    """Passes each connection that arrives at `address` on to `target`."""

    def __init__(self, target):
        self.target = target
        self.overheard = None  # a bytearray here collects all that passes
        self.alter = None  # a function here is given all that passes, and returns what is to go on
        self._listener = socket.create_server((target[0], 0))
        self.address = self._listener.getsockname()
        self._flowing, self._refusing = threading.Event(), False
        self._sockets, self._lock = set(), threading.Lock()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        """Holds all traffic back and tells neither end, as a pulled cable does."""
        self._flowing.clear()

    def reset(self):
        """Breaks the open connections, and each new one."""
        with self._lock:
            self._refusing = True
            for end in self._sockets:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
                    end.shutdown(socket.SHUT_RDWR)
        self._flowing.set()

    def heal(self):
        """What was held back arrives late."""
        self._refusing = False
        self._flowing.set()

    def close(self):
        self.reset()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, caller):
        with contextlib.suppress(OSError), caller, socket.socket() as called:
            self._flowing.wait()
            with self._lock:
                if self._refusing:
                    return
                called.connect(self.target)
                self._sockets |= {caller, called}
            back = threading.Thread(target=self._copy, args=(called, caller), daemon=True)
            back.start()
            self._copy(caller, called)
            back.join()
            with self._lock:
                self._sockets -= {caller, called}

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if self.overheard is not None:
                    self.overheard += data
                sink.sendall(self.alter(data) if self.alter else data)
        self._flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
