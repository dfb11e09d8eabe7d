"""A rival's process. It builds one way of running a program, and then times it on request."""

import importlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from workbench.diagnostics.memory import peak_growth
from workbench.experiments.processes import serve
from workbench.experiments.rivals.portable import Portable, Unsupported
from workbench.experiments.rivals.systems import System
from workbench.experiments.rivals.ways import Built


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


class _Server:
    """A request is the name of a method, and its arguments."""

    def __init__(self, message: tuple[System, Portable, str]) -> None:
        system, self._program, folder = message
        # What is compiled holds the user's constants, and a cache would hide the time to compile.
        os.chdir(folder)
        os.environ.update(dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder))
        importlib.import_module(system.package)
        self._module = importlib.import_module(f"{__package__}.{system.module}")
        self._built: Built

    def __call__(self, request: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            return "ok", getattr(self, request[0])(*request[1:])
        except Unsupported as error:
            return "unsupported", str(error)
        except Exception as error:
            return "error", f"{type(error).__name__}: {error}".partition("\n")[0]

    def build(self, options: dict[str, Any]) -> tuple[Any, ...]:
        self._built, built_s = _timed(partial(self._module.build, self._program, **options))
        results, first_s = _timed(self._built.call)
        return (
            self._built.as_numpy(results),
            self._built.words,
            self._built.is_lazy,
            built_s,
            first_s,
        )

    def second_call(self) -> tuple[float, int | None]:
        (_, took), grown = peak_growth(partial(_timed, self._built.call))
        return took, None if grown is None else grown + self._built.work_bytes

    def seconds(self, repeats: int) -> float:
        call, start = self._built.call, time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats


if __name__ == "__main__":
    serve(_Server)
