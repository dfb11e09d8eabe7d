"""Saying, in the user's terms, why an exception came out of converted code."""

import re
import sys
import traceback

import jax

from workbench.compiler.frontend.python.jumps import RESULT
from workbench.compiler.frontend.python.session import (
    ConversionError,
    NeedsValue,
    current,
    here,
    is_users_frame,
    refusal,
)
from workbench.compiler.ir.nodes import Source

_HINTS = {
    jax.errors.TracerBoolConversionError: (
        "the truth of a traced value is needed in code that is not converted: a library, a "
        "generator, a function with no source, a comprehension's filter, a match, a comparison of "
        "tuples, or an and/or with := in it. Use plain if statements, or jnp.where"
    ),
    jax.errors.TracerIntegerConversionError: (
        "a traced integer is used where Python needs its value. Keep the data in a JAX array of a "
        "fixed size, and write to it with x = x.at[i].set(v)"
    ),
    jax.errors.TracerArrayConversionError: (
        "a traced value is handed to NumPy. Use jax.numpy: jnp.sin for np.sin, and "
        "x = x.at[i].set(v) for x[i] = v"
    ),
    jax.errors.ConcretizationTypeError: (
        "a traced value is used where Python needs a number. Use jax.numpy, such as jnp.sin for "
        "math.sin, and keep shapes fixed"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "a traced mask makes the shape depend on the data. Use jnp.where(mask, x, 0)"
    ),
}


def raised_at(error: BaseException) -> Source | None:
    """The innermost line of the user's in the traceback."""
    places = [
        Source(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users_frame(frame.f_code)
    ]
    return places[-1] if places else here()


def diagnosed(error: BaseException, *, is_conditional: bool) -> ConversionError | None:
    """The error to report, unless `error` has nothing to do with tracing.

    It `is_conditional` if it came from a block that the data may never choose.
    """
    if isinstance(error, ConversionError):
        return error
    where, found = raised_at(error), None
    if isinstance(error, NameError):
        found = _lost(error)
    for kind, hint in _HINTS.items():
        found = found or (NeedsValue(hint, where) if isinstance(error, kind) else None)
    if found is None and is_conditional:
        found = ConversionError(_in_traced_block(error), where)
    if found is not None:
        found.__cause__ = error
    return found


def _lost(error: NameError) -> ConversionError | None:
    named = re.search(r"'(\w+)'", str(error))
    for lost in reversed(current().lost.values()):
        if named and named[1] == lost.name:
            what = "the result" if lost.name == RESULT else lost.name
            return ConversionError(f"{what} {lost.problem}", lost.where)
    return None


def _in_traced_block(error: BaseException) -> str:
    if isinstance(error, RecursionError):
        return "a recursion that a traced test ends has no fixed depth. Write it as a while loop"
    if isinstance(error, ValueError) and "read-only" in str(error):
        return (
            "a NumPy array is changed in place under a traced test. Make it a JAX array, and "
            "write x = x.at[i].set(v)"
        )
    if isinstance(error, TypeError) and "unhashable" in str(error) and "Tracer" in str(error):
        return "a traced value cannot be a key. Index a list or an array with it"
    described = f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    if isinstance(error, IndexError) and "static" in str(error).lower():
        return (
            "a slice with traced bounds has no fixed shape. Use lax.dynamic_slice, or mask the "
            "whole array with jnp.where"
        )
    return (
        f"{described}, under a traced test. Every block that such a test guards is run while "
        "tracing, so none may raise. Check arguments before the call, or return jnp.nan"
    )


def trying(kinds: str) -> None:
    """Called before a `try` that catches these kinds. A traced number never raises one."""
    is_numeric = re.search("ZeroDivision|Overflow|Arithmetic|Index|Lookup", kinds)
    if current().is_trial or (is_numeric and current().levels and current().integers):
        raise refusal(
            "a traced number raises nothing for this try to catch. Test for the case with if"
        )


def caught() -> None:
    """Called as an exception reaches `except` or `with`, which must not swallow one of tracing."""
    error = sys.exception()
    if error is not None and (found := diagnosed(error, is_conditional=False)):
        current().failure = found
        raise found
