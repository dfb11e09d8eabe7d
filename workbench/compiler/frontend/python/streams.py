"""Iterators and random generators, whose state is hidden and moves on when they are used."""

import gc
import operator
import pickle
import random
import sys
import traceback
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import numpy as np

from workbench.compiler.frontend.python.session import is_users_frame, refusal

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
#: Those behind the functions of `random` and `np.random`.
_SHARED = [vars(random)["random"].__self__, vars(np.random)["random"].__self__]


def _state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(pickle.loads(state))


def _position(iterator: Any, depth: int = 4) -> Any:
    """Something that changes when the iterator advances, or one that it reads from does."""
    held = gc.get_referents(iterator) if depth else []
    inner = [x for each in held for x in (each if type(each) is tuple else [each])]
    place = getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)
    parts = [_position(x, depth - 1) if isinstance(x, Iterator) else id(x) for x in inner]
    return operator.length_hint(iterator), place, repr(iterator), parts


class Streams:
    """Those that some code can reach. The generators of `random` and `np.random` always count."""

    def __init__(self) -> None:
        #: Each with its position when it was met.
        self.iterators: list[tuple[Any, Any]] = []
        self.generators = list(_SHARED)

    def add(self, thing: Any) -> None:
        if isinstance(thing, GENERATORS) and not isinstance(thing, random.SystemRandom):
            self.generators.append(thing)
        elif isinstance(thing, Iterator):
            self.iterators.append((thing, _position(thing)))

    @property
    def identities(self) -> frozenset[int]:
        return frozenset(map(id, (*self.generators, *(x for x, _ in self.iterators))))

    @property
    def has_advanced(self) -> bool:
        return any(_position(iterator) != before for iterator, before in self.iterators)

    def check(self) -> None:
        if self.has_advanced:
            raise refusal(
                "an iterator is advanced under this traced test, which is a side effect. Put its "
                "items in an array, and keep an index"
            )


class Draws:
    """The states of some random generators, as they were when this was made."""

    def __init__(self, generators: list[Any]) -> None:
        self._states = [(each, _state(each)) for each in generators]

    def __bool__(self) -> bool:
        """Whether any has been drawn from since, by any thread."""
        return any(_state(each) != before for each, before in self._states)

    def undo(self) -> None:
        for generator, state in self._states:
            if _state(generator) != state:
                _set_state(generator, state)


def is_alone() -> bool:
    """Whether no other thread is running the user's code, and so may be drawing too."""
    others = (x for thread, x in sys._current_frames().items() if thread != get_ident())
    frames = (frame for each in others for frame, _ in traceback.walk_stack(each))
    return not any(is_users_frame(frame.f_code) for frame in frames)
