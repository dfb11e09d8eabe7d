"""A process that answers requests, and can be ended when one takes too long or too much memory."""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

_POLL_SECONDS = 0.05
_ENDED = object()


class Failed(Exception):
    """Its arguments are a row's status and message."""


class Process:
    """It runs a module that calls `serve`, without the environment variables that are `unset`."""

    def __init__(self, module: str, unset: Collection[str] = ()) -> None:
        root = str(Path(__file__).parents[2])
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
        # On a GPU, each process would otherwise take most of the memory.
        env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": paths}
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid())],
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
                    raise Failed("crash", f"exit status {self.popen.wait()}: {self._last_words()}")
                return reply
            if self._resident() - before > memory:
                raise Failed("memory", f"it took more than {memory:,.0f} bytes")
        raise Failed("timeout", f"it took more than {timeout:.0f} s")

    def _family(self) -> list[psutil.Process]:
        """It may start a compiler, and on Windows a virtual environment's Python starts another."""
        with suppress(psutil.Error):
            if self.popen.poll() is None:
                own = psutil.Process(self.popen.pid)
                return [own, *own.children(recursive=True)]
        return []

    def _resident(self) -> int:
        with suppress(psutil.Error):
            return sum(each.memory_info().rss for each in self._family())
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
            for each in self._family():
                with suppress(psutil.Error):
                    each.kill()
            self.popen.wait()
            for stream in (self.popen.stdin, self.log):
                with suppress(OSError):
                    stream and stream.close()


def _end_with(parent: int) -> None:
    """A request may never return to read that the parent has gone."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


def serve(start: Callable[[Any], Callable[[Any], Any]]) -> None:
    """`start` takes the first message, and gives the function that answers each later one."""
    # What the user's function prints must not get into the replies.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        try:
            answer = start(pickle.load(requests))
        except Exception as error:
            return reply(f"{type(error).__name__}: {error}")
        reply(None)
        while True:
            reply(answer(pickle.load(requests)))
    except (EOFError, BrokenPipeError):
        return None
