"""A warm process that evaluates candidates, and is replaced when one crashes or hangs it."""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from workbench.tuning.racing import Request
from workbench.tuning.space import Trial

_POLL_SECONDS = 0.05
_ENDED = object()


class CannotStart(RuntimeError):
    """A worker could not load the problem, or compile its default."""


class _Failed(Exception):
    """Its arguments are a trial's status and message."""


class _Process:
    def __init__(self, unset: Collection[str]) -> None:
        root = str(Path(__file__).parents[2])
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
        # On a GPU, each process would otherwise take most of the memory.
        env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": paths}
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.tuning.serve", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={name: value for name, value in env.items() if name not in unset},
            # An interrupt is the parent's to handle. Windows has process groups, and no sessions.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.replies: queue.Queue[Any] = queue.Queue()
        self.is_ready, self._ending = False, threading.Lock()
        threading.Thread(target=self._read, args=(self.popen.stdout,), daemon=True).start()

    def _read(self, stream: IO[bytes]) -> None:
        with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError), stream:
            while True:
                self.replies.put(pickle.load(stream))
        self.replies.put(_ENDED)

    def ask(self, message: Any, timeout: float, memory: float) -> Any:
        assert self.popen.stdin is not None
        with suppress(OSError, ValueError):
            pickle.dump(message, self.popen.stdin)
            self.popen.stdin.flush()
        deadline, before = time.monotonic() + timeout, self._resident()
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                if (reply := self.replies.get(timeout=_POLL_SECONDS)) is _ENDED:
                    raise _Failed("crash", f"exit status {self.popen.wait()}: {self._last_words()}")
                return reply
            if self._resident() - before > memory:
                raise _Failed("memory", f"it took more than {memory:,.0f} bytes")
        raise _Failed("timeout", f"it took more than {timeout:.0f} s")

    def _resident(self) -> int:
        with suppress(psutil.Error):
            # On Windows, a virtual environment's Python only launches the real one.
            own = psutil.Process(self.popen.pid)
            return sum(each.memory_info().rss for each in (own, *own.children()))
        return 0

    def _last_words(self) -> str:
        with suppress(OSError, ValueError):
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").strip().splitlines()
            return next((x for x in lines if "Check failed" in x), lines[-1] if lines else "")[:300]
        return ""

    def end(self) -> None:
        """The thread that waits for a reply calls this too, when it sees the process die."""
        with self._ending:
            self.popen.kill()
            self.popen.wait()
            for stream in (self.popen.stdin, self.log):
                with suppress(OSError):
                    stream and stream.close()


class Worker:
    """Its process starts at once, so that its imports overlap with the caller's own work.

    It does not inherit the environment variables that are `unset`.
    """

    def __init__(self, unset: Collection[str] = ()) -> None:
        self._unset = unset
        self._process: _Process | None = _Process(unset)
        self._is_closed = False
        self._lock = threading.Lock()

    def evaluate(self, parcel: bytes, start_timeout: float, request: Request) -> Trial:
        with self._lock:
            if self._is_closed:
                raise CannotStart("the worker is closed")
            process = self._process = self._process or _Process(self._unset)
            try:
                if not process.is_ready:
                    if (problem := process.ask(parcel, start_timeout, float("inf"))) is not None:
                        raise _Failed("error", problem)
                    process.is_ready = True
                trial: Trial = process.ask(request, request.timeout, request.memory)
                return trial
            except _Failed as failure:
                process.end()
                self._process, (status, message) = None, failure.args
                if not process.is_ready:
                    raise CannotStart(message) from None
                return Trial(request.settings, status, message=message)

    def close(self) -> None:
        """It may be called while another thread is in `evaluate`."""
        self._is_closed = True
        if process := self._process:
            process.end()
