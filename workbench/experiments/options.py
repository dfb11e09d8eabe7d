"""A comparison's rivals and baseline, as the log's `options` has them. It is never run."""

import ast
from collections.abc import Mapping
from contextlib import suppress

from workbench.api.calls import Function, name_of
from workbench.compiler.frontend import syntax
from workbench.experiments.rivals import NAMES, TIMEOUT_S, Rival


def as_options(rivals: Mapping[str, Rival], baseline: Function | None, timeout_s: float) -> str:
    named = (
        f"{key!r}: {repr(x) if isinstance(x, str) else name_of(x)}" for key, x in rivals.items()
    )
    options = [f"rivals={{{', '.join(named)}}}"] * bool(rivals)
    options += [f"rival_timeout_s={timeout_s!r}"] * (timeout_s != TIMEOUT_S)
    return ", ".join(options + [f"baseline={name_of(baseline)}"] * bool(baseline))


def _keyword(options: str | None, name: str) -> ast.expr | None:
    with suppress(SyntaxError, ValueError):
        match syntax.parse(f"compare({options or ''})").body:
            case [ast.Expr(ast.Call(keywords=keywords))]:
                return next((x.value for x in keywords if x.arg == name), None)
    return None


def rivals_in(options: str | None) -> dict[str, str | None]:
    """By each rival's name, the built-in one that it is; or None for a function of the user's."""
    if not isinstance(node := _keyword(options, "rivals"), ast.Dict):
        return {}
    found = (
        (getattr(x, "value", None) for x in pair)
        for pair in zip(node.keys, node.values, strict=True)
    )
    return {str(name): x if x in NAMES else None for name, x in found}


def timeout_in(options: str | None) -> float | None:
    value = getattr(_keyword(options, "rival_timeout_s"), "value", None)
    return value if isinstance(value, int | float) else None
