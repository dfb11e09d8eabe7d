"""What `explain`, `compare` and the others work on: a function, or a NumPyro model's potential."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from workbench.api.calls import Argnums, Function, name_of, unbound, unwrapped
from workbench.api.data import WithData, unstaged
from workbench.api.guards.reads import Reads
from workbench.api.subject import Subject
from workbench.compiler.frontend.python.tracing import as_users

if TYPE_CHECKING:
    from workbench.api.potentials import Posterior

_STATEMENTS = frozenset(("sample", "factor", "param", "deterministic", "plate"))
_STRATEGY = "init_strategy"


def subject_of(
    f: Function,
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
    argnums: Argnums | None,
    has_aux: bool,
    *,
    seeks_nan: bool = False,
) -> Subject:
    """Only a model takes `keywords`. Its latent values are those of a start of NUTS.

    That is one where the density is finite, unless it `seeks_nan`.
    """
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    if not is_model(f, args, keywords):
        for name in keywords:
            raise TypeError(
                f"got an unexpected keyword argument {name!r}. Only a NumPyro model's keywords are "
                f"passed on, so give those of {name_of(f)} to wb.bind or functools.partial"
            )
        return Subject(f, args, argnums, has_aux=has_aux)
    if argnums not in (0, None) or has_aux:
        raise TypeError(
            f"{name_of(f)} is a NumPyro model, whose potential is differentiated by its latent "
            "values. Leave out argnums and has_aux"
        )
    from workbench.api.potentials import Posterior

    posterior = Posterior(_with_arguments(f, args, keywords), keywords.get(_STRATEGY))

    def potential(latents: dict[str, Any]) -> Any:
        return posterior.potential(latents)

    potential.__name__ = posterior.name
    vars(potential)["posterior"] = posterior
    return Subject(potential, (posterior.faulty_start() if seeks_nan else posterior.start(),), 0)


def posterior_of(f: Function) -> "Posterior | None":
    """That of which `f` is the potential."""
    found = getattr(f, "posterior", None)
    return found if type(found).__module__ == "workbench.api.potentials" else None


def _with_arguments(f: Function, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Function:
    """By name where it can be, since formulas call the data by their names."""
    f, given = unstaged(f), {name: x for name, x in keywords.items() if name != _STRATEGY}
    with suppress(TypeError, ValueError):
        call = inspect.signature(f).bind(*args, **given)
        named = list(call.signature.parameters.values())[: len(args)]
        if all(x.kind is x.POSITIONAL_OR_KEYWORD for x in named):
            args, given = (), {x.name: call.arguments[x.name] for x in named} | given
    if isinstance(f, WithData) and not args and given.keys().isdisjoint(f.keywords):
        return WithData(f.func, **f.keywords | given)
    return WithData(partial(f, *args) if args else f, **given)


def is_model(f: Function, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> bool:
    """It is run to find out only if it may use NumPyro, and tracing it gives no result."""
    if "numpyro" not in sys.modules or posterior_of(f) or not _may_have_sites(unstaged(f)):
        return False
    call = _with_arguments(f, args, keywords)
    plain = Subject(f, args, None, kwargs=dict(keywords))
    if plain.is_traceable:
        results = plain.traced.results
        if jax.tree.leaves(unwrapped(results.unflatten([0] * results.num_leaves))):
            return False
    from workbench.api import potentials

    return potentials.is_model(call)


def _may_have_sites(f: Function) -> bool:
    if isinstance(unbound(f), sys.modules["numpyro"].primitives.Messenger):
        return True
    with as_users(f):
        reads = Reads(f)
    values = (x for holder in reads.holders.values() for x in holder.before.values())
    homes = (str(getattr(x, "__module__", "")) for x in values if callable(x))
    is_named = not _STATEMENTS.isdisjoint(reads.usage.attributes | reads.usage.globals)
    return is_named or any(x.startswith("numpyro.") for x in homes)
