"""What is known while one function is being traced, and how a fault in it is reported."""

import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from workbench.compiler.frontend.python.jumps import PREFIX
from workbench.compiler.frontend.python.source import is_library_file, is_library_module
from workbench.compiler.ir.nodes import Source


class ConversionError(TypeError):
    """Python code cannot run on traced values. The message says where, and what to write."""

    def __init__(self, problem: str, where: Source | None = None) -> None:
        self.where = where
        if where is not None:
            text = linecache.getline(*where).strip()
            problem = f"{where.file}:{where.line}: {problem}" + f"\n    {text}" * bool(text)
        super().__init__(problem)


class NeedsValue(ConversionError):
    """An error that running without `jit` may avoid, as when NumPy is given an inactive array."""


class StateFound(BaseException):
    """The call has an effect in Python. This passes libraries' handlers, and all further tries."""

    @classmethod
    def of(cls, place: object) -> "StateFound":
        return cls(
            f"the call changes {place}, and compiled code would do so only once. Pass that state "
            "in and return its new value, or coarsen a pure function inside this one"
        )


class Need(Flag):
    """What a trace found that it lacks."""

    NONE = 0
    #: Python's floats in 64 bits, its order of NaN, and a check that its integers fit.
    EXACTNESS = auto()
    #: The values of the Python numbers among the arguments.
    ARGUMENTS = auto()
    #: Checks at run time for what Python would raise.
    CHECKS = auto()


class Level(NamedTuple):
    """A traced block that is being run."""

    #: It runs when this is true. Under `vmap` it runs anyway, and its results are dropped.
    predicate: Any
    #: It is a loop that Python could run too, so that any doubt is settled by unrolling it.
    is_trial: bool


@dataclass
class Session:
    #: Whether loops of a static length may be kept as loops.
    rolls: bool = False
    is_exact: bool = False
    checks: bool = False
    needs: Need = Need.NONE
    #: An installed package that counts as the user's, because the traced function is in it.
    package: str | None = None
    #: The identities of the objects that were there before the call, and so outlive its tracers.
    outside: frozenset[int] = frozenset()
    #: The same for the iterators and random generators among them.
    streams: frozenset[int] = frozenset()
    levels: list[Level] = field(default_factory=list)
    #: By identity, each tracer that stands for a Python integer, and a bound on its size.
    integers: dict[int, tuple[Any, float]] = field(default_factory=dict)
    #: The identities of those among them that cannot be negative.
    naturals: set[int] = field(default_factory=set)
    #: By identity, integer tracers with their `ranges.Range`.
    ranges: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    #: By identity, each tracer that stands for a Python float.
    floats: dict[int, Any] = field(default_factory=dict)
    #: By identity, the values that stand for one or another of Python's objects.
    joined: dict[int, Any] = field(default_factory=dict)
    #: By identity, the tracers for numbers that Python would have known, had a loop been unrolled.
    statics: dict[int, Any] = field(default_factory=dict)
    #: By identity, the tracers that stand for one or another NumPy array.
    numpy_arrays: dict[int, Any] = field(default_factory=dict)
    #: How often the `statics` were computed with, less exactly than Python would have.
    roundings: int = 0
    #: Holds whether a check has failed; and the errors that may stand for, by their messages.
    failed: CellType = field(default_factory=lambda: CellType(False))
    errors: dict[str, Exception] = field(default_factory=dict)
    #: The state of JAX's tracing in which `failed` may be given a tracer.
    carrying: Any = None
    #: An error that the user's code may have swallowed.
    failure: ConversionError | None = None
    #: Whether an integer that might overflow has been made a float.
    has_promoted: bool = False
    has_rolled: bool = False
    has_integer_arguments: bool = False
    #: By the identity of its cell, each variable that has no one value, and why.
    lost: dict[int, Any] = field(default_factory=dict)
    cells: list[CellType] = field(default_factory=list)
    #: Containers that were copied though Python would share them.
    frozen: list[Any] = field(default_factory=list)
    converted: dict[FunctionType, FunctionType] = field(default_factory=dict)
    failed_trials: Counter[CodeType] = field(default_factory=Counter)

    @property
    def is_trial(self) -> bool:
        return any(level.is_trial for level in self.levels)

    def forget_tracers(self) -> None:
        for known in (self.integers, self.naturals, self.ranges, self.statics, self.numpy_arrays):
            known.clear()
        self.floats, self.joined = {}, {}

    def owns(self, thing: Any) -> bool:
        """Whether a function or class is the user's."""
        if isinstance(thing, FunctionType):
            module = thing.__globals__.get("__name__")
            is_library = is_library_file(thing.__code__.co_filename)
        else:
            module = thing.__module__
            is_library = is_library_module(module)
        return not is_library or str(module).partition(".")[0] == self.package


_current: ContextVar[Session | None] = ContextVar("session", default=None)


def current() -> Session:
    """A converted closure may be called after its session, as a `custom_vjp` rule is."""
    return _current.get() or Session()


@contextmanager
def using(session: Session) -> Iterator[Session]:
    token = _current.set(session)
    try:
        yield session
    finally:
        _current.reset(token)


def is_converted(code: CodeType) -> bool:
    return any(name.startswith(PREFIX) for name in code.co_freevars)


def is_users_frame(code: CodeType) -> bool:
    return is_converted(code) or not is_library_file(code.co_filename)


def here() -> Source | None:
    """The user's line that is running."""
    frame: Any = sys._getframe()
    while frame and not is_users_frame(frame.f_code):
        frame = frame.f_back
    return frame and Source(frame.f_code.co_filename, frame.f_lineno)


def refusal(problem: str) -> ConversionError:
    return ConversionError(problem, here())
