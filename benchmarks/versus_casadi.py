"""The gallery's small-state loops, written again in CasADi, beside the workbench's translation.

It needs `pip install casadi` and a C compiler. Each step is a symbolic SX function, which a fold
runs over the rows. CasADi gets its quickest of forward and reverse mode, and of its virtual machine
and C. Its arguments are passed by pointer, so no time goes on converting them.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import casadi as ca
import jax
import numpy as np

import workbench as wb
from workbench.diagnostics.timing import paired_ratio
from workbench.gallery import EXAMPLES

#: The steps that are written out as one expression.
UNROLLED = 10
#: Reverse mode computes the value again at each level of a nest, so fewer levels run more quickly,
#: and take longer to build.
FANS = 20, 200
OPTIONS = {"cse": True, "ad_weight": 1}
#: Forward mode is tried for up to so many parameters. With 17, it loses, and builds for a minute.
MOST_FORWARD = 8


class Fold(NamedTuple):
    """`step(state, row, params)` is run over the rows, and `loss(state)` is the result."""

    start: list[float]
    step: Callable[[Any, Any, Any], Any]
    rows: Any
    loss: Callable[[Any], Any] = lambda state: state[-1]
    #: What is computed of the parameters before the loop.
    prepared: Callable[[Any], Any] = lambda params: params


def oscillator(*, steps: int) -> Fold:
    def step(s: Any, _: Any, p: Any) -> Any:
        v = s[1] - 10 / steps * (p[0] * s[0] + p[1] * s[1])
        return ca.vertcat(s[0] + 10 / steps * v, v)

    return Fold([1, 0], step, np.zeros(steps), ca.sumsqr)


def garch(returns: Any) -> Fold:
    def step(s: Any, r: Any, p: Any) -> Any:
        return ca.vertcat(p[0] + p[1] * r * r + p[2] * s[0], s[1] + ca.log(s[0]) + r * r / s[0])

    return Fold([1, 0], step, returns)


def kalman(series: Any) -> Fold:
    move = ca.sparsify(ca.DM([[1, 1], [0, 1]]))

    def step(s: Any, y: Any, noise: Any) -> Any:
        mean = move @ s[:2]
        cov = move @ ca.reshape(s[2:6], 2, 2) @ move.T + ca.diag(noise[:2])
        spread, e = cov[0, 0] + noise[2], y - mean[0]
        gain, nll = cov[:, 0] / spread, s[6] + (ca.log(spread) + e * e / spread) / 2
        return ca.vertcat(mean + gain * e, ca.vec(cov - gain @ gain.T * spread), nll)

    return Fold([0, 0, 1, 0, 0, 1, 0], step, series, prepared=ca.exp)


def epidemic(observed: Any) -> Fold:
    h = 100 / len(observed)

    def step(state: Any, seen: Any, p: Any) -> Any:
        def flow(s: Any) -> Any:
            caught, healed = p[0] * s[0] * s[1], p[1] * s[1]
            return ca.vertcat(-caught, caught - healed)

        k1 = flow(s := state[:2])
        k2 = flow(s + h / 2 * k1)
        k3 = flow(s + h / 2 * k2)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + flow(s + h * k3))
        return ca.vertcat(s, state[2] + (s[1] - seen) ** 2)

    return Fold([0.99, 0.01, 0], step, observed)


def regimes(counts: Any) -> Fold:
    def prepared(p: Any) -> Any:
        rows = [row - ca.logsumexp(row) for row in ca.vertsplit(p[:64], 8)]
        return ca.vertcat(*rows, p[64:], ca.exp(p[64:]))

    def step(belief: Any, count: Any, p: Any) -> Any:
        seen = belief + count * p[64:72] - p[72:]
        return ca.vertcat(*(ca.logsumexp(p[j:64:8] + seen) for j in range(8)))

    return Fold([0] * 8, step, counts, ca.logsumexp, prepared)


def factors(series: Any) -> Fold:
    def step(s: Any, y: Any, p: Any) -> Any:
        move, loadings = ca.reshape(p[:9], 3, 3).T, ca.reshape(p[9:15], 3, 2).T
        mean, cov = s[:3], ca.reshape(s[3:12], 3, 3)
        spread = loadings @ cov @ loadings.T + ca.diag(p[15:])
        gain, surprise = ca.solve(spread, loadings @ cov).T, y - loadings @ mean
        misfit = surprise.T @ ca.solve(spread, surprise) + ca.log(ca.det(spread))
        cov = move @ (cov - gain @ loadings @ cov) @ move.T + ca.DM.eye(3)
        return ca.vertcat(move @ (mean + gain @ surprise), ca.vec(cov), s[12] + misfit)

    start = [0, 0, 0, *np.eye(3).ravel(), 0]
    return Fold(start, step, series, prepared=lambda p: ca.vertcat(p[:15], ca.exp(p[15:])))


FOLDS = {make.__name__: make for make in (oscillator, garch, kalman, epidemic, regimes, factors)}


def over_rows(step: Any, iterations: int, fan: int) -> Any:
    """`mapaccum`'s nesting, with `fan` calls at each level, and the innermost steps as one SX."""
    kind, times = ca.SX, UNROLLED
    while iterations > 1:
        times = max(k for k in range(1, times + 1) if iterations % k == 0)
        state, shared = (kind.sym("x", step.size1_in(k)) for k in (0, 2))
        rows = kind.sym("rows", step.size1_in(1), step.size2_in(1) * times)
        last = state
        for part in ca.horzsplit(rows, step.size2_in(1)):
            last = step(last, part, shared)
        step = ca.Function(f"fold_{iterations}", [state, rows, shared], [last], OPTIONS)
        kind, iterations, times = ca.MX, iterations // times, fan
    return step


def differentiated(fold: Fold, count: int, mode: str, fan: int, folder: str | None) -> Any:
    """The value and gradient by `count` parameters. With a folder, it is compiled there as C."""
    params, size = ca.MX.sym("params", count), len(fold.start)
    rows = ca.MX.sym("rows", np.size(fold.rows[0]), len(fold.rows))
    prepared = fold.prepared(params)
    state, row, shared = (ca.SX.sym("x", n) for n in (size, rows.size1(), prepared.numel()))
    after, start = fold.step(state, row, shared), ca.DM(fold.start)
    if mode == "forward":
        # CasADi's own forward mode would compute the value again at each level of the nest.
        slopes = ca.SX.sym("slopes", size, shared.numel())
        moved = ca.jtimes(after, state, slopes) + ca.jacobian(after, shared)
        state, after = ca.veccat(state, slopes), ca.veccat(after, moved)
        start = ca.veccat(start, ca.DM.zeros(slopes.numel()))
    step = ca.Function("step", [state, row, shared], [ca.densify(after)], OPTIONS)
    last = over_rows(step, len(fold.rows), fan)(start, rows, prepared)
    loss = fold.loss(ending := last[:size])
    if mode == "forward":
        through = ca.reshape(last[size:], size, -1) @ ca.jacobian(prepared, params)
        end = ca.SX.sym("end", size)
        slope = through.T @ ca.Function("last", [end], [ca.gradient(fold.loss(end), end)])(ending)
    else:
        slope = ca.gradient(loss, params)
    flags = {"flags": ["-O3", "-march=native"], "directory": f"{folder}/", "cleanup": False}
    as_c = {"jit": True, "compiler": "shell", "jit_options": flags, "jit_cleanup": False}
    return ca.Function("both", [params, rows], [loss, ca.densify(slope)], as_c if folder else {})


def by_pointer(function: Any, params: Any) -> Callable[..., Any]:
    """As `compare` takes a rival. The parameters are copied in, and the rows are read in place."""
    leaves, tree = jax.tree.flatten(params)
    ends = np.cumsum([leaf.size for leaf in leaves])
    flat, value, slope = np.zeros(ends[-1]), np.zeros(1), np.zeros(ends[-1])
    parts = zip(np.split(slope, ends[:-1]), leaves, strict=True)
    gradient = tree.unflatten(part.reshape(leaf.shape) for part, leaf in parts)
    buffer, run = function.buffer()
    buffer.set_arg(0, memoryview(flat))
    buffer.set_res(0, memoryview(value))
    buffer.set_res(1, memoryview(slope))

    def call(params: Any, *data: Any) -> Any:
        np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(params)], out=flat)
        for rows in data:
            buffer.set_arg(1, memoryview(np.asarray(rows).ravel()))
        run()
        return value[0], gradient

    return call


def ways_of(fold: Fold, params: Any, folder: str) -> Iterator[tuple[str, Any]]:
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    modes = [("reverse", fan) for fan in FANS] + [("forward", FANS[0])] * (count <= MOST_FORWARD)
    for (mode, fan), (kind, where) in itertools.product(modes, {"VM": None, "C": folder}.items()):
        call = by_pointer(differentiated(fold, count, mode, fan, where), params)
        yield f"{mode}, {kind}, fan {fan}", call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(FOLDS))
    jax.config.update("jax_enable_x64", True)
    ratios = []
    for name in parser.parse_args().programs:
        f, args = EXAMPLES[name].at("large")
        fold = FOLDS[name](*map(np.asarray, args[1:]), **f.keywords)
        with tempfile.TemporaryDirectory() as folder:
            ways = list(ways_of(fold, args[0], folder))
            rivals = dict(ways) | {"translated": "casadi"}
            rows = wb.compare(f, *args, rivals=rivals, log=None)
        assert (rows.status == "ok").all(), rows
        _, _, *others, translated = rows.itertuples()
        by_hand = min(others, key=lambda row: row.time_s)
        ratios.append(paired_ratio(translated.samples, by_hand.samples).median)
        print(
            f"{name:11} by hand {by_hand.time_s * 1e3:6.2f} ms ({by_hand.variant}); translated "
            f"{ratios[-1]:.2f} times that: {translated.message}",
            flush=True,
        )
    print(f"the median is {statistics.median(ratios):.2f}, and the worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
