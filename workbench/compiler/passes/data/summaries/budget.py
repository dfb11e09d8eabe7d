"""The memory and time that work on data may take at compile time, in proportion to the job."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

#: Any job may take this many bytes, and so many more for each byte of its data.
_LEAST_BYTES, _BYTES_PER_BYTE = 2**27, 12
#: Likewise the rows that may be read, for each element that the program computes.
_LEAST_ROWS, _ROWS_PER_ELEMENT = 2**24, 8


class Declined(Exception):
    """A summary cannot be made, or would not be safe. The message says why."""


class Budget:
    """Each cost is stated before it is incurred. One that is past the budget raises `Declined`."""

    def __init__(self, memory_limit: int, data_bytes: int) -> None:
        self.most_bytes = min(memory_limit, _LEAST_BYTES + _BYTES_PER_BYTE * data_bytes)
        self._limit = "memory_limit" if self.most_bytes == memory_limit else "their allowance"
        self.start(0)

    def start(self, elements: int) -> None:
        """Begin on a value for which the program computes this many elements."""
        self._held, self._rows_left = 0, _LEAST_ROWS + _ROWS_PER_ELEMENT * elements

    def afford(self, nbytes: int) -> None:
        """Before making arrays that are soon dropped."""
        if (needed := self._held + nbytes) > self.most_bytes:
            need, most = (f"{x / 2**20:,.1f} MiB" for x in (needed, self.most_bytes))
            raise Declined(f"working on the data would take {need}, and {self._limit} is {most}")

    def hold(self, nbytes: int) -> None:
        """Before making arrays that are kept until the value is done."""
        self.afford(nbytes)
        self._held += nbytes

    def read(self, rows: int) -> None:
        self._rows_left -= rows
        if self._rows_left < 0:
            raise Declined("following its terms would take far longer than computing them")


_libraries, _lock = cache(ThreadpoolController), threading.RLock()


@contextmanager
def on_one_thread() -> Iterator[None]:
    """A BLAS's threads wait for one another by spinning, at each column of a factorisation.

    On a busy machine that takes a hundred times as long as the arithmetic. The lock keeps
    concurrent compilations from restoring one another's setting.
    """
    with _lock, _libraries().limit(limits=1, user_api="blas"):
        yield
