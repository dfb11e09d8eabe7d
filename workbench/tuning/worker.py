"""A warm process that evaluates candidates, and is replaced when one crashes or hangs it."""

import threading
from collections.abc import Collection

from workbench.experiments.processes import Failed, Process
from workbench.tuning.racing import Request
from workbench.tuning.space import Trial

_SERVER = "workbench.tuning.serve"


class CannotStart(RuntimeError):
    """A worker could not load the problem, or compile its default."""


class Worker:
    """Its process starts at once, so that its imports overlap with the caller's own work.

    It does not inherit the environment variables that are `unset`.
    """

    def __init__(self, unset: Collection[str] = ()) -> None:
        self._unset = unset
        self._process: Process | None = Process(_SERVER, unset)
        self._is_closed = False
        self._lock = threading.Lock()

    def evaluate(self, parcel: bytes, start_timeout: float, request: Request) -> Trial:
        with self._lock:
            if self._is_closed:
                raise CannotStart("the worker is closed")
            process = self._process = self._process or Process(_SERVER, self._unset)
            try:
                if not process.is_ready:
                    if (problem := process.ask(parcel, start_timeout, float("inf"))) is not None:
                        raise Failed("error", problem)
                    process.is_ready = True
                trial: Trial = process.ask(request, request.timeout, request.memory)
                if trial.status == "error" and "CUDA" in trial.message.upper():
                    # After a fault on a card, every later call in the process would fail too.
                    raise Failed("crash", trial.message)
                return trial
            except Failed as failure:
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
