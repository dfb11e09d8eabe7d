"""The JAX programs of GradBench, run as they are from a checkout of it.

Its *eval* makes the inputs, and sends them to a *tool* as lines of JSON. Here the workbench is that
tool. It runs the checkout's JAX program on each input, and takes what that gives to `jax.grad`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api.calls import Function
from workbench.experiments.programs import Case, Program, ProgramError

_PACKAGE = Path("python", "gradbench", "gradbench")
#: It only tests the protocol, and makes each input from the last answer.
_NO_BENCHMARK = "hello"
_ONE_RUN = {"runs": 1, "min_runs": 1, "min_seconds": 0}


def names_in(checkout: Path, wanted: Sequence[str]) -> list[str]:
    """By default, every eval that has a JAX program."""
    tools = (x.stem for x in (checkout / _PACKAGE / "tools" / "jax").glob("*.py"))
    found = sorted(x for x in tools if (checkout / _PACKAGE / "evals" / x / "run.py").is_file())
    if not (found := [x for x in found if x != _NO_BENCHMARK]):
        raise ProgramError(
            f"{checkout} is not a checkout of GradBench: it has no programs in "
            f"{_PACKAGE / 'tools' / 'jax'} with evals in {_PACKAGE / 'evals'}"
        )
    for name in (x for x in wanted if x not in found):
        raise ProgramError(f"GradBench has no JAX program {name!r}; it has: {', '.join(found)}")
    return list(wanted) or found


def cases(checkout: Path, name: str, size: str | None) -> Iterator[tuple[Program, str]]:
    """One for each of the eval's inputs, as they come; or for the one described as `size`."""
    root, seen, sizes = str((checkout / _PACKAGE).parent.resolve()), list[Case](), dict[str, None]()
    sys.path[:0] = [root] * (root not in sys.path)
    grad = _watching(name, seen)
    module, x64 = _imported(name, grad)
    for message in _evaluations(root, name):
        sizes[described := str(message.get("description", message["id"]))] = None
        if size not in (None, described):
            continue
        seen.clear()
        with jax.enable_x64(x64), mock.patch.object(jax, "grad", grad):
            getattr(module, message["function"]).wrapped(message["input"] | _ONE_RUN)
            jax.effects_barrier()
        for case in seen[:1]:
            yield Program(None, lambda *_, case=case: case, x64, (described,)), described
    if size is not None and size not in sizes:
        raise ProgramError(f"GradBench's {name} has no size {size!r}; it has: {'; '.join(sizes)}")


def _imported(name: str, grad: Function) -> tuple[ModuleType, bool]:
    """Afresh, since it may say `from jax import grad`; and whether it turns float64 on."""
    before, module = jax.enable_x64.value, f"gradbench.tools.jax.{name}"
    for own in [x for x in sys.modules if x.partition(".")[0] == "gradbench"]:
        del sys.modules[own]
    with mock.patch.object(jax, "grad", grad), mock.patch.object(jax.config, "update") as update:
        try:
            imported = importlib.import_module(module)
        except ImportError as error:
            raise ProgramError(f"GradBench's {name} cannot be imported: {error}") from None
    return imported, before or mock.call("jax_enable_x64", True) in update.mock_calls


def _watching(name: str, seen: list[Case]) -> Function:
    """In place of `jax.grad`. The arrays that a function closes over become its arguments too."""

    def grad(f: Function, argnums: int = 0) -> Function:
        def watched(*args: Any) -> Any:
            at = jax.make_jaxpr(lambda x: f(*args[:argnums], x, *args[argnums + 1 :]))(
                args[argnums]
            )
            jaxpr, closure = compat.split_tracers(at)

            def program(x: Any, *closure: Any) -> Any:
                return jaxpr_as_fun(jaxpr)(*closure, *jax.tree.leaves(x))[0]

            program.__name__ = name
            jax.debug.callback(
                lambda *own: seen.append(Case(program, own)), args[argnums], *closure
            )
            return jax.tree.map(jnp.ones_like, args[argnums])

        return watched

    return grad


def _evaluations(root: str, name: str) -> Iterator[dict[str, Any]]:
    """No output is sent back, since the eval would check that with a program in C++."""
    paths = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", f"gradbench.evals.{name}.run"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stderr=errors, env=os.environ | {"PYTHONPATH": paths}, **pipes
        ) as run,
    ):
        assert run.stdin and run.stdout
        try:
            for message in map(json.loads, run.stdout):
                if message["kind"] == "end":
                    break
                if message["kind"] == "evaluate":
                    yield message
                reply = {
                    "id": message["id"],
                    "tool": "jax",
                    "success": message["kind"] != "evaluate",
                }
                os.write(run.stdin.fileno(), json.dumps(reply).encode() + b"\n")
            if run.wait():
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ProgramError(f"GradBench's eval {name} failed: {cause}")
        finally:
            run.kill()
