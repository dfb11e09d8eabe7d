"""Capturing a jaxpr as SSA, with its control flow as regions."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from itertools import takewhile
from typing import Any

import jax
import numpy as np
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend import equinox
from workbench.compiler.frontend.primitives import largest_in, translate, type_of
from workbench.compiler.frontend.variables import NAME_MARK, Name, assigned_names, parameter_names
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import inputs_of, mark_activity
from workbench.compiler.ir.emit import is_generated, origin_of
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Program, Region, Source, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS
from workbench.compiler.ir.sites import Site
from workbench.runtime.late import LATE_CALL, lowered
from workbench.runtime.members import any_member_p, masked_p
from workbench.runtime.wide import SEALED_CALL

_LARGEST_MERGED = 2**15
_PYTHON_LOOPS = os.path.join(os.path.dirname(__file__), "python", "loops.py")


def capture(name: str, jaxpr: Any, names: Sequence[Name], active: Sequence[bool]) -> Program:
    """A closed jaxpr as a program, operation for operation."""
    avals = [var.aval for var in compat.open_jaxpr(jaxpr)[0].invars]
    params = [
        Value(type_of(aval), name=own, active=flag)
        for aval, own, flag in zip(avals, names, active, strict=True)
    ]
    builder = Builder(verbatim=True)
    body = builder.finish(params, Reader(builder, located=True).read(jaxpr, params))
    mark_activity(body)
    return Program(name, body)


def capture_identity(jaxpr: Any) -> Region:
    """The same for telling programs apart."""
    params, builder = [Value(type_of(x)) for x in jaxpr.in_avals], Builder(verbatim=True)
    return builder.finish(params, _IdentityReader(builder, located=False).read(jaxpr, params))


def capture_values(jaxpr: Any, platform: str) -> Region:
    """The same for code that is only run: every call is opened, whatever its derivative is."""
    params = [Value(type_of(aval)) for aval in jaxpr.in_avals]
    builder = Builder()
    return builder.finish(params, _ValueReader(builder, platform).read(jaxpr, params))


def capture_as_run(jaxpr: Any, platform: str, names: Sequence[str]) -> Region:
    """The same after the last passes, and with no request to XLA left in it."""
    params = [Value(type_of(x), name=name) for x, name in zip(jaxpr.in_avals, names, strict=True)]
    builder = Builder()
    return builder.finish(params, FinalReader(builder, platform).read(jaxpr, params))


def trace_into(b: Builder, fn: Callable[..., Sequence[Any]], args: Sequence[Value]) -> list[Value]:
    """Append what the JAX function `fn` does to `args`. Passes use it to borrow JAX's rules."""
    # A product of vectors may become one of matrices, which an accelerator would round harder.
    with jax.default_matmul_precision("highest"):
        jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args))
    first, source = len(b.ops), b.source
    results, b.source = _PieceReader(b, located=True).read(jaxpr, args), source
    mark_activity(Region([], b.ops[first:], []))
    return results


def _constant(data: Any, aval: Any) -> Value:
    type = type_of(aval)
    if not type.is_plain:
        return Value(type, const=data)
    with np.errstate(over="ignore"):
        return constant(data if isinstance(data, jax.Array) else np.asarray(data, type.dtype))


def _name(values: Sequence[Value], names: Sequence[Name]) -> None:
    for value, name in zip(values, names, strict=False):
        if name and not value.is_const and (value.op is not None or value.name is None):
            value.name = name


def _spread(names: Sequence[Name], count: int) -> Sequence[Name]:
    """For `count` values: a name each, or the numbered name of the one tuple that they are."""
    if len(names) == 1 < count and names[0]:
        return [f"{names[0]}_{k}" for k in range(count)]
    return names if len(names) == count else ()


class Reader:
    """Appends jaxprs to a builder. If `located`, their source lines and names are the user's."""

    def __init__(self, builder: Builder, located: bool) -> None:
        self.b = builder
        self.located = located
        #: Where the equation that is being read was made; and the one that holds its jaxpr.
        self.frame: Any = None
        self.caller: Any = None

    def read(self, closed: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        env |= {
            var: _constant(data, var.aval)
            for var, data in zip(jaxpr.constvars, consts, strict=True)
        }

        def value(atom: Any) -> Value:
            return _constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]

        frames = [equinox.callers_frame(eqn) if self.located else None for eqn in jaxpr.eqns]
        outer = self.b.source
        for eqn, frame, following in zip(jaxpr.eqns, frames, [*frames[1:], None], strict=False):
            if frame is not None:
                self.b.source = self.source(eqn, Source(frame.file_name, frame.start_line), outer)
            self.frame = frame
            results = self.equation(eqn, [value(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
            # One expression can make several equations. The last gives its value.
            if frame is not None and frame != following:
                self.name_results(eqn, results)
        return [value(atom) for atom in jaxpr.outvars]

    def source(self, eqn: core.JaxprEqn, own: Source, outer: Source | None) -> Source | None:
        """The line to give an equation that was made at `own`, in a jaxpr that is at `outer`."""
        return own

    def name_results(self, eqn: core.JaxprEqn, results: list[Value]) -> None:
        # A caller outside the loop or branch that is being read has other values.
        frames = takewhile(lambda x: x != self.caller, compat.user_frames(eqn))
        names = assigned_names(frames)
        body = eqn.params.get("jaxpr") or eqn.params.get("body_jaxpr")
        if body is not None and compat.open_jaxpr(body)[0].debug_info.traced_for == "fori_loop":
            results = results[-len(names) :]
        if len(names) >= len(results):
            _name(results, names)

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "name" and params["name"].startswith(NAME_MARK):
            args[0].adopt_name(params["name"].removeprefix(NAME_MARK))
            return args
        if name == "jit" and compat.is_plain_jit(eqn):
            # JAX caches the traces of its own functions, with the lines of their first caller.
            located = self.located and not compat.is_jax_own(compat.open_jaxpr(params["jaxpr"])[0])
            return self.with_(self.b, located).read(params["jaxpr"], args)
        if name == LATE_CALL:
            return self.read(params["call_jaxpr"], args)
        if name == compat.CHECKED_ONE:
            return [constant(1, np.dtype(np.float32))]
        if (results := self.from_library(eqn, args)) is not None:
            return results
        arrays = all(type_of(var.aval).dtype is not None for var in (*eqn.invars, *eqn.outvars))
        # Reverse mode needs the IR for a while loop. What is inside it has the context too.
        is_bare = arrays and compat.own_context(eqn) is None
        if name == "scan" and is_bare:
            return self.scan(args, params)
        if name == "while" and arrays:
            return self.while_loop(args, params)
        if name == "cond" and is_bare and params.get("branches_platforms") is None:
            return self.branch(eqn, args)
        return translate(self.b, eqn, args)

    def from_library(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value] | None:
        if (code := equinox.exact_code(eqn)) is None:
            return equinox.translate(self.b, eqn, args)
        first, results = len(self.b.ops), self.read(code, args)
        for loop in (op for op in self.b.ops[first:] if isinstance(op, Loop)):
            loop.purpose = equinox.purpose_of(eqn)
        return results

    def with_(self, builder: Builder, located: bool) -> "Reader":
        other = copy(self)
        other.b, other.located, other.caller = builder, located, self.frame
        return other

    def inner(self) -> "Reader":
        return self.with_(self.b.nested(), self.located)

    def parameter_names(self, jaxpr: Any) -> Sequence[Sequence[Name]]:
        return parameter_names(*compat.defined_at(jaxpr)[1:])

    def body_params(self, closed: Any, skipped: int, carried: int = 0) -> list[Value]:
        jaxpr, _ = compat.open_jaxpr(closed)
        params = [Value(type_of(var.aval)) for var in jaxpr.invars[skipped:]]
        groups = self.parameter_names(jaxpr) if self.located and not _is_pythons(closed) else []
        if len(groups) == 2 and not carried and jaxpr.debug_info.traced_for == "fori_loop":
            # As a while loop, it carries its limit after its counter.
            groups = [groups[0], [None], _spread(groups[1], len(params) - 2)]
        names = [name for group in groups for name in group]
        if len(names) == len(params) or (groups and len(names) - len(groups[-1]) == len(params)):
            _name(params, names)
        elif carried and len(groups) == 2:
            _name(params[:carried], _spread(groups[0], carried))
            _name(params[carried:], _spread(groups[1], len(params) - carried))
        return params

    def scan(self, args: list[Value], params: dict[str, Any]) -> list[Value]:
        shared, carried = compat.scan_counts(params)
        inner, entries = self.inner(), self.body_params(params["jaxpr"], shared, carried)
        body = inner.b.finish(entries, inner.read(params["jaxpr"], [*args[:shared], *entries]))
        length = int(params["length"])
        results = [Value(entry.type) for entry in entries[:carried]]
        results += [
            Value(row.type.with_shape((length, *row.shape))) for row in body.results[carried:]
        ]
        # What no iteration reads needs no start, which would keep alive the variable that it comes
        # from.
        read = set(inputs_of(body.ops, body.results))
        starts = [
            self.b.full(x.type, 0)
            if length and entry not in read and x.type.is_plain and not x.is_const
            else x
            for x, entry in zip(args[shared:], entries[:carried], strict=False)
        ]
        loop = Loop(
            args=[*starts, *args[shared + carried :]],
            results=results,
            regions=[body],
            carried=carried,
            length=length,
            reverse=params["reverse"],
            unroll=params["unroll"],
            is_pythons=_is_pythons(params["jaxpr"]),
        )
        return self.sited(loop)

    def while_loop(self, args: list[Value], params: dict[str, Any]) -> list[Value]:
        """The test moves to the end of the body, and its outcome becomes the first carry."""
        tested, shared = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inner = self.inner()
        entries = self.body_params(params["body_jaxpr"], params["body_nconsts"])
        (first,) = self.read(params["cond_jaxpr"], args[:tested] + args[shared:])
        state = inner.read(params["body_jaxpr"], args[tested:shared] + entries)
        (again,) = inner.read(params["cond_jaxpr"], args[:tested] + state)
        if first.shape:
            # Under vmap, each member has its own test, and keeps its state once that has failed.
            running = Value(first.type, name="running")
            state = [
                inner.kept_unless(running, new, old)
                for new, old in zip(state, entries, strict=True)
            ]
            (again,) = inner.read(params["cond_jaxpr"], args[:tested] + state)
            entries, state, args = (
                [running, *entries],
                [again, *state],
                [*args[:shared], first, *args[shared:]],
            )
            first = self.b.emit("any_member", first, is_scalar=True)
            again = inner.b.emit("any_member", again, is_scalar=True)
        entries = [Value(first.type, name="again"), *entries]
        loop = Loop(
            args=[first, *args[shared:]],
            results=[Value(entry.type) for entry in entries],
            regions=[inner.b.finish(entries, [again, *state])],
            carried=len(entries),
            length=None,
            is_pythons=_is_pythons(params["body_jaxpr"]),
        )
        return self.sited(loop)[-len(compat.open_jaxpr(params["body_jaxpr"])[0].outvars) :]

    def kept_unless(self, running: Value, new: Value, old: Value) -> Value:
        shape = running.shape + (1,) * (len(new.shape) - len(running.shape))
        return self.b.emit("select", self.b.reshape(running, shape), new, old)

    def branch(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        index, arms = args[0], []
        for jaxpr in eqn.params["branches"]:
            inner = self.inner()
            arms.append(inner.b.finish([], inner.read(jaxpr, args[1:])))
        if (op := index.made_by("convert")) and op.args[0].dtype == BOOL and len(arms) == 2:
            index = op.args[0]
        results = [Value(type_of(var.aval)) for var in eqn.outvars]
        return self.sited(Branch(args=[index], results=results, regions=arms))

    def sited(self, op: Loop | Branch) -> list[Value]:
        if isinstance(op, Loop):
            for carry in op.carries:
                carry.entry.adopt_name(carry.next.name)
                carry.exit.name = carry.entry.name
                if carry.next.op in op.body.ops:
                    carry.next.adopt_name(carry.entry.name)
        op.site = Site.unnamed(op)
        return self.b.append(op)


class _IdentityReader(Reader):
    def from_library(self, eqn: core.JaxprEqn, args: list[Value]) -> None:
        """A program's fingerprint does not depend on which libraries are seen through."""


class _PieceReader(Reader):
    """For what a pass has traced. Only the generated code in it comes of the user's lines."""

    def source(self, eqn: core.JaxprEqn, own: Source, outer: Source | None) -> Source | None:
        return (origin_of(own) if is_generated(own) else None) or outer

    def name_results(self, eqn: core.JaxprEqn, results: list[Value]) -> None:
        """It has no names of the user's."""

    def parameter_names(self, jaxpr: Any) -> Sequence[Sequence[Name]]:
        return ()


class _ValueReader(Reader):
    def __init__(self, builder: Builder, platform: str) -> None:
        super().__init__(builder, located=True)
        self.platform = platform

    def name_results(self, eqn: core.JaxprEqn, results: list[Value]) -> None:
        """A line of the value's code also makes the operations of its derivative."""

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if compat.own_context(eqn) is not None or eqn.effects:
            return super().equation(eqn, args)
        if name in ("stop_gradient", "name") or (name == "select_n" and len({*args[1:]}) == 1):
            return args[-1:]
        if name == "reduce_precision" and args[0].type.is_float:
            info = np.finfo(args[0].dtype)
            if (params["exponent_bits"], params["mantissa_bits"]) == (info.nexp, info.nmant):
                return args
        # What is to be computed again could be merged with what it repeats, and so be stored.
        is_kept = name in CHECKPOINTS and params["differentiated"] and params["prevent_cse"]
        if name in CHECKPOINTS and not (is_kept and largest_in(eqn) > _LARGEST_MERGED):
            return self.read(params["jaxpr"], args)
        if code := compat.plain_code(eqn, self.platform):
            return self.read(code[0], [args[k] for k in code[1]])
        return super().equation(eqn, args)

    def from_library(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value] | None:
        """No `vmap` is still to come, so a mask is true, and a single flag is its own test."""
        if eqn.primitive is masked_p or equinox.is_mask(eqn):
            return args[1:2]
        if (eqn.primitive is any_member_p or equinox.is_test(eqn)) and not args[0].shape:
            return args
        results = equinox.translate(self.b, eqn, args)
        code = equinox.plain_code(eqn) if results is None else None
        return results if code is None else self.read(code, args)


class FinalReader(_ValueReader):
    """It opens every call, those that are rewritten when they are lowered among them."""

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == LATE_CALL:
            destination = compat.Destination((self.platform,), is_exported=True)
            rewritten = lowered(destination, **params)
            return self.read(jax.make_jaxpr(rewritten)(*params["call_jaxpr"].in_avals), args)
        if name == SEALED_CALL:
            with jax.enable_x64(params["x64"]):
                code = jax.make_jaxpr(params["function"])(*(x.aval for x in eqn.invars))
                return self.read(code, args)
        if name in ("jit", *CHECKPOINTS):
            return self.read(params["jaxpr"], args)
        if name == "unspecified":
            return args
        return list(map(self._plain, super().equation(compat.without_context(eqn), args)))

    def _plain(self, x: Value) -> Value:
        op = x.made_by("any_member")
        return self.b.emit("any", *op.args, axes=tuple(range(len(op.args[0].shape)))) if op else x


def _is_pythons(body: Any) -> bool:
    """Whether the conversion of Python's control flow made this body of a loop."""
    return compat.defined_at(compat.open_jaxpr(body)[0])[1] == _PYTHON_LOOPS
