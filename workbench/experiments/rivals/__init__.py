"""Other systems' gradients of a function: those that are built in, and the user's own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from workbench.api.calls import Function, name_of
from workbench.api.subject import Subject
from workbench.experiments.rivals import eager, forward, given, remote
from workbench.experiments.rivals.systems import EAGER, FORWARD, NAMES, check_name
from workbench.experiments.runs import Variant

__all__ = ["NAMES", "TIMEOUT_S", "Rival", "Rivals", "named", "variant_of"]

TIMEOUT_S = 120.0

#: A built-in one by its name, or a function.
Rival = str | Function
Rivals = Mapping[str, Rival] | Sequence[Rival] | str | None


def named(rivals: Rivals) -> dict[str, Rival]:
    if not isinstance(rivals, Mapping | list | tuple | str | None):
        raise TypeError(f"rivals must be a list or a mapping, not {type(rivals).__name__}")
    found: dict[str, Rival] = {}
    if isinstance(rivals, Mapping):
        found = dict(rivals)
    else:
        for rival in [rivals] if isinstance(rivals, str) else rivals or ():
            name = rival if isinstance(rival, str) else name_of(rival)
            if found.setdefault(name, rival) != rival:
                raise ValueError(f"two rivals are called {name!r}: name them in a mapping")
    for name, rival in found.items():
        if isinstance(rival, str):
            check_name(rival)
        elif not callable(rival):
            raise TypeError(f"{name} must be a function, not {type(rival).__name__}")
    return found


def variant_of(
    rival: Rival, subject: Subject, f: Function, expected: Any, timeout_s: float, stack: ExitStack
) -> Variant:
    """It raises `Failed` if there can be none. `f` is what JAX is given, and gives `expected`.

    A process that the variant needs lasts as long as `stack`.
    """
    if not isinstance(rival, str):
        return given.variant_of(subject, subject.on_pure_args(rival), expected)
    if by_jax := {EAGER: eager.variant_of, FORWARD: forward.variant_of}.get(rival):
        return by_jax(subject, f, timeout_s)
    return remote.variant_of(rival, subject, expected, timeout_s, stack)
