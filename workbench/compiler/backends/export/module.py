"""The whole value and gradient as a module that needs only JAX and NumPy."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.compiler.backends.export.primitives import NoSource, body_of, source_of
from workbench.compiler.frontend.jaxprs import capture_as_run
from workbench.compiler.ir.builder import Builder, rewritten
from workbench.compiler.ir.emit import emit, origin_of
from workbench.compiler.ir.expressions import literal, tuple_of
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Op, Opaque, Program, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition

#: More numbers than this do not belong in a source file.
LARGEST_CONSTANT = 100_000
#: The part of an object's name that differs between processes.
_ADDRESS = " at 0x[0-9a-fA-F]+"

_HEAD = '''"""The value and gradient of {name}, written by phi-workbench with JAX {jax}.

Call `value_and_grad` as you would call {name}, with arguments of the types in TYPES.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

#: How the arguments are nested, with whatever is static in them.
STRUCTURE = {structure!r}
#: For each leaf of the arguments: its dtype and shape; or, in a list, the value that is built in.
TYPES = {types}
'''
_ENTRY = """

@jax.jit
def _compiled(*leaves):
    with jax.enable_x64({is_wide}):
        return {entry}(*leaves)


def value_and_grad(*args):
    if jax.config.jax_enable_x64 != {x64}:
        raise TypeError("this derivative needs jax_enable_x64 to be {x64}")
    (leaves, structure), arrays = jax.tree.flatten(args), []
    if (found := re.sub({address!r}, "", str(structure))) != STRUCTURE:
        raise TypeError(f"the arguments are nested as {{found}}, and not as {{STRUCTURE}}")
    for k, (leaf, wanted) in enumerate(zip(leaves, TYPES)):
        if isinstance(wanted, tuple):
            arrays.append(leaf := jnp.asarray(leaf))
        found = (str(leaf.dtype), leaf.shape) if isinstance(wanted, tuple) else [leaf]
        if found != wanted:
            raise TypeError(f"leaf {{k}} of the arguments is {{found}}, and not {{wanted}}")
    results = _compiled(*arrays)

    def like(position, start):
        tree = jax.tree.structure(args[position])
        return jax.tree.unflatten(tree, results[start : start + tree.num_leaves])

    return {results}
"""


class ExportError(ValueError):
    """The derivative cannot be written for JAX alone. The message says what prevents that."""


class Signature(NamedTuple):
    """How the arguments' leaves and the jaxpr's results relate to a call."""

    #: For each leaf: None if the jaxpr takes it, and else a list of its fixed value.
    fixed: Sequence[list[Any] | None]
    names: Sequence[str]
    #: The value with any auxiliary results, in which an array is its position among the results.
    value: Any
    #: The position of each argument that is differentiated, and of its first result.
    gradients: Sequence[tuple[int, int]]
    is_tuple: bool
    structure: Any


@dataclass
class Result:
    position: int


def module_of(name: str, jaxpr: Any, signature: Signature, platform: str) -> str:
    body = pruned(rewritten(capture_as_run(jaxpr, platform, signature.names), _without_runtime))
    module = emit(Program("computed", body))
    obstacles = list[str]()
    helpers = list(_helpers(body, module.namespace, obstacles))
    try:
        params = iter(body.params)
        types = [
            f"[{source_of(own[0])}]" if own else repr((str((x := next(params)).dtype), x.shape))
            for own in signature.fixed
        ]
        value = _nested(signature.value)
    except NoSource:
        obstacles.append("an argument or an auxiliary result that is no array, number or string")
    if obstacles:
        listed = "; ".join(dict.fromkeys(obstacles))
        raise ExportError(
            f"the derivative of {name} cannot be written for JAX alone: it has {listed}"
        )
    derivatives = [f"like({position}, {start})" for position, start in signature.gradients]
    results = f"{value}, {tuple_of(derivatives) if signature.is_tuple else derivatives[0]}"
    code = module.source.partition("runtime as rt\n")[2]
    lines = (line for line in code.split("\n") if not line.endswith("is in the namespace"))
    structure, listed = re.sub(_ADDRESS, "", str(signature.structure)), f"[{', '.join(types)}]"
    head = _HEAD.format(name=name, jax=jax.__version__, structure=structure, types=listed)
    own = {"results": results, "x64": jax.enable_x64.value, "address": _ADDRESS}
    # A summary of float32 data is computed in float64.
    is_wide = own["x64"] or any(x.dtype == np.float64 for op in body.walk() for x in op.results)
    entry = _ENTRY.format(entry=module.entry, is_wide=is_wide, **own)
    return "\n\n".join([head, *helpers]).rstrip("\n") + "\n" + "\n".join(lines) + entry


def _without_runtime(b: Builder, op: Op) -> list[Value] | None:
    if op.kind != "one_minus_square":
        return None
    return [b.emit("mul", b.emit("add", 1.0, op.args[0]), b.emit("sub", 1.0, op.args[0]))]


def _helpers(body: Region, namespace: Mapping[str, Any], obstacles: list[str]) -> Iterator[str]:
    """Definitions of what the code finds in its namespace."""
    opaque = {id(op.apply): op for op in body.walk() if isinstance(op, Opaque)}
    obstacles += [_placed(op) for op in body.walk() if "rt." in (definition(op).code or "")]
    for name, item in namespace.items():
        if op := opaque.get(id(item)):
            try:
                yield f"def {name}(*args):\n    return {body_of(op)}\n"
            except NoSource:
                obstacles.append(_placed(op))
        elif not isinstance(item.dtype, np.dtype):
            obstacles.append("a constant random key, which could be an argument")
        elif item.size > LARGEST_CONSTANT:
            obstacles.append(f"a constant of shape {item.shape}, which could be an argument")
        else:
            yield f"{name} = np.array({literal(np.asarray(item))}, '{item.dtype}')\n"


def _placed(op: Op) -> str:
    source = origin_of(op.source)
    return spoken(op) + (
        f" on line {source.line} of {os.path.basename(source.file)}" if source else ""
    )


def _nested(tree: Any) -> str:
    if isinstance(tree, Result):
        return f"results[{tree.position}]"
    if type(tree) is dict:
        return f"{{{', '.join(f'{source_of(key)}: {_nested(x)}' for key, x in tree.items())}}}"
    if type(tree) is list:
        return f"[{', '.join(map(_nested, tree))}]"
    return tuple_of(list(map(_nested, tree))) if type(tree) is tuple else source_of(tree)
