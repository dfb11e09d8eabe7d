"""CasADi: a graph that is differentiated symbolically, and compiled as C or run by its machine."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import casadi as ca
import numpy as np

from workbench.compiler.ir.nodes import Loop
from workbench.experiments.rivals.casadi_graphs import Graph, scalar_work, suits_forward
from workbench.experiments.rivals.casadi_spellings import column
from workbench.experiments.rivals.portable import Portable
from workbench.experiments.rivals.ways import Built, Way

#: Reverse mode computes the value again at each level of a nest, so fewer levels run more quickly,
#: and take longer to build.
_FANS = 20, 200
#: More steps in one graph save calls, but are ordered by their results, and so overlap less.
_UNROLLED = 2, 10
_LARGEST_UNROLLED = 500_000
#: By the most lines that each gets through in about half a minute.
_OPTIMISATIONS = {60_000: "-O3", 150_000: "-O1"}


def ways(program: Portable) -> list[Way]:
    loops = [op for op in program.body.ops if isinstance(op, Loop)]
    longest = max((op.length or 0 for op in program.body.walk() if isinstance(op, Loop)), default=0)
    found = [Way({"fan": fan}) for fan in _FANS[: 1 + (longest > _FANS[1])]]
    if any(map(suits_forward, loops)):
        found += [Way({"fan": _FANS[0], "is_forward": True, "unrolled": k}) for k in _UNROLLED]
    if scalar_work(program.body) <= _LARGEST_UNROLLED:
        found.append(Way({"fan": 0}))
    if any(op.kind == "stop_gradient" for op in program.body.walk()):
        found.append(Way({"fan": _FANS[0], "has_scalars": False}, is_fallback=True))
    return found


def build(program: Portable, **options: Any) -> Built:
    graph = Graph(**options)
    kind = ca.MX if graph.fan else ca.SX
    inputs = [kind.sym("x", x.size) for x in program.body.params]
    results = [kind(column(x)) for x in graph.run(program.body, inputs, {})]
    if program.varied:
        varied = list(dict.fromkeys(program.varied))
        (derivatives,) = ca.reverse(results[:1], [inputs[k] for k in varied], [[kind(1)]])
        results += [derivatives[varied.index(k)] for k in program.varied]
    function, how = _compiled(ca.Function("program", inputs, list(map(ca.densify, results))))
    args = [np.ravel(x).astype(float) for x in program.inputs]
    outputs, (buffer, run) = [np.zeros(x.numel()) for x in results], function.buffer()
    for k, x in enumerate(args):
        buffer.set_arg(k, x.data)
    for k, x in enumerate(outputs):
        buffer.set_res(k, x.data)

    def as_numpy(_: Any, alive: Any = (args, buffer, function)) -> list[np.ndarray]:
        """The arrays are passed by pointer, so they must last as long as this does."""
        return outputs

    mode = f" in {'forward' if graph.is_forward else 'reverse'} mode" * bool(program.varied)
    form = "a graph of matrices and calls" if graph.fan else "one graph of scalars"
    words = f"as {form}{mode}, {how}, in float64 on 1 thread"
    return Built(run, as_numpy, words, work_bytes=8 * (function.sz_w() + function.sz_iw()))


def _compiled(function: Any) -> tuple[Any, str]:
    compiler, interpreted = shutil.which("cc"), (function, "on its virtual machine")
    if compiler is None or function.n_instructions() > max(_OPTIMISATIONS):
        return interpreted
    function.generate("program.c")
    lines = Path("program.c").read_bytes().count(b"\n")
    if (level := next((x for most, x in _OPTIMISATIONS.items() if lines <= most), None)) is None:
        return interpreted
    command = [
        compiler,
        level,
        "-march=native",
        "-fPIC",
        "-shared",
        "program.c",
        "-oprogram.so",
        "-lm",
    ]
    if subprocess.run(command, check=False).returncode:
        return interpreted
    return ca.external("program", "./program.so"), f"as C from cc {level}"
