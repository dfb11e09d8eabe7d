"""Iterators and random generators, whose state is hidden and moves on when they are used."""

import gc
import operator
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.frontend.python.session import refusal

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    is_pythons = generator is random or isinstance(generator, random.Random)
    return generator.getstate() if is_pythons else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(state)


def _position(iterator: Any, depth: int = 4) -> Any:
    """Something that changes when the iterator advances, or one that it reads from does."""
    held = gc.get_referents(iterator) if depth else []
    inner = [x for each in held for x in (each if type(each) is tuple else [each])]
    place = getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)
    parts = [_position(x, depth - 1) if isinstance(x, Iterator) else id(x) for x in inner]
    return operator.length_hint(iterator), place, repr(iterator), parts


class Streams:
    """Those that a block can reach, as they were before it. The modules' own generators count."""

    def __init__(self) -> None:
        self.iterators: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = [
            (each, _state(each)) for each in (random, np.random)
        ]

    def add(self, thing: Any) -> None:
        if isinstance(thing, GENERATORS) and not isinstance(thing, random.SystemRandom):
            self._generators.append((thing, _state(thing)))
        elif isinstance(thing, Iterator):
            self.iterators.append((thing, _position(thing)))

    def drawn(self) -> list[tuple[Any, Any]]:
        return [x for x in self._generators if pickle.dumps(_state(x[0])) != pickle.dumps(x[1])]

    def check(self) -> None:
        if self.drawn():
            raise refusal(
                "this block would draw once, while tracing, and not each time that it runs. Draw "
                "beforehand into an array, or use jax.random with a key"
            )
        if any(_position(iterator) != before for iterator, before in self.iterators):
            raise refusal(
                "an iterator is advanced under this traced test, which is a side effect. Put its "
                "items in an array, and keep an index"
            )

    def restore(self) -> None:
        """An iterator cannot be put back."""
        for generator, state in self.drawn():
            _set_state(generator, state)
