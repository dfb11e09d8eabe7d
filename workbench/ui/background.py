"""Work that runs beside the notebook's cells."""

import threading
from collections.abc import Callable, Collection

import jax

from workbench import devices

Job = Callable[[], None]
_THREAD = "workbench"


def is_background() -> bool:
    return threading.current_thread().name == _THREAD


class JobQueue:
    """It runs one job at a time. Unless it `queues`, a waiting job gives way to a newer one."""

    def __init__(self, on_error: Callable[[Exception], None], *, queues: bool = False) -> None:
        self._on_error, self._queues = on_error, queues
        # JAX keeps these for each thread, so a job would not otherwise see those of its caller.
        self._x64, self._device = jax.enable_x64.value, devices.current()
        self._lock, self._waiting = threading.Lock(), list[Job]()
        #: It runs after each job.
        self.after: Job = lambda: None
        self.idle = threading.Event()
        self.idle.set()

    def run(self, job: Job) -> None:
        with self._lock:
            self._waiting = [*self._waiting * self._queues, job]
            if self.idle.is_set():
                self.idle.clear()
                # Not a daemon: XLA can abort a process that ends in the middle of a compilation.
                threading.Thread(target=self._work, name=_THREAD).start()

    def _next(self) -> Job | None:
        with self._lock:
            if not self._waiting:
                self.idle.set()
                return None
            return self._waiting.pop(0)

    def _work(self) -> None:
        with jax.enable_x64(self._x64), devices.using(self._device):
            while job := self._next():
                for part in (job, self.after):
                    try:
                        part()
                    except Exception as error:
                        self._on_error(error)


def wait_for(queues: Collection[JobQueue]) -> None:
    """Return when all are idle at once. A job of one may start a job in another."""
    while busy := [queue for queue in queues if not queue.idle.is_set()]:
        busy[0].idle.wait()
