"""Where trials run: in a worker process, in this one, or on the workers of a Dask cluster."""

import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from workbench.tuning.evaluate import Evaluator
from workbench.tuning.racing import Request
from workbench.tuning.space import Trial
from workbench.tuning.worker import Worker


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many trials may run at once."""

    def submit(self, request: Request) -> Future[Trial]: ...
    def close(self) -> None: ...


class InProcess:
    """For a device that one process has to itself. Nothing guards against a crash or a hang."""

    size = 1

    def __init__(self, evaluate: Evaluator) -> None:
        self._evaluate = evaluate

    def submit(self, request: Request) -> Future[Trial]:
        future: Future[Trial] = Future()
        future.set_result(self._evaluate(request))
        return future

    def close(self) -> None:
        pass


class Local:
    size = 1

    def __init__(self, worker: Worker, parcel: bytes, start_timeout: float) -> None:
        self._worker, self._start = worker, (parcel, start_timeout)
        self._thread = ThreadPoolExecutor(1)

    def submit(self, request: Request) -> Future[Trial]:
        return self._thread.submit(self._worker.evaluate, *self._start, request)

    def close(self) -> None:
        self._worker.close()
        self._thread.shutdown(cancel_futures=True)


#: A program would be slower under these than it will be for its user.
_SET_BY_DASK = (
    "MALLOC_TRIM_THRESHOLD_",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
#: In a process of the cluster, the worker of each search. A crash then spares that process too.
_workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def _evaluate_there(search: str, parcel: bytes, start_timeout: float, request: Request) -> Trial:
    with _workers_lock:
        worker = _workers[search] = _workers.get(search) or Worker(_SET_BY_DASK)
    return worker.evaluate(parcel, start_timeout, request)


def _close_there(search: str) -> None:
    if worker := _workers.pop(search, None):
        worker.close()


class Cluster:
    """Each Dask worker runs one trial at a time, and times it beside its own default and best."""

    def __init__(self, client: Any, parcel: bytes, start_timeout: float) -> None:
        self._client, self._search = client, uuid.uuid4().hex
        # As a task's result it is sent once, and the scheduler can restore it if a worker is lost.
        self._parcel, self._start_timeout = client.submit(bytes, parcel, pure=False), start_timeout
        self._busy: dict[str, Future[Trial]] = {}

    @property
    def size(self) -> int:
        return max(1, len(self._client.nthreads()))

    def submit(self, request: Request) -> Future[Trial]:
        idle = [x for x in self._client.nthreads() if x not in self._busy or self._busy[x].done()]
        # If that worker is lost, Dask runs the trial on another.
        executor = self._client.get_executor(
            workers=idle[:1] or None, allow_other_workers=bool(idle), pure=False
        )
        future: Future[Trial] = executor.submit(
            _evaluate_there, self._search, self._parcel, self._start_timeout, request
        )
        self._busy |= dict.fromkeys(idle[:1], future)
        return future

    def close(self) -> None:
        for future in self._busy.values():
            future.cancel()
        with suppress(OSError):
            self._parcel.release()
            self._client.run(_close_there, self._search, on_error="ignore")
