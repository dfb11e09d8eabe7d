"""Seeded random models of the kinds that people fit, each spelt in one of several ways.

A maker takes a `random.Random`, and returns a function of one tree of arrays, with that tree.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg
from support import total


def _normal(r, *shape):
    return np.random.default_rng(r.getrandbits(32)).standard_normal(shape)


def _by_hand(x, axis):
    top = jnp.max(x, axis, keepdims=True)
    return jnp.squeeze(top, axis) + jnp.log(jnp.sum(jnp.exp(x - top), axis))


def chain(r, most=9):
    """A hidden Markov model or a conditional random field."""
    states, iterations, batch = r.randint(2, 5), r.randint(3, most), r.choice([(), (), (3,)])
    lse = r.choice([jax.nn.logsumexp, _by_hand, lambda x, axis: jnp.log(jnp.exp(x).sum(axis))])
    form = r.choice(["after", "before", "inside", "product", "varying"])
    is_masked, is_normalised, reverse = (r.random() < 0.3 for _ in range(3))
    mask = _normal(r, *batch, iterations) < 0.5

    def one(start, move, emissions, mask):
        def step(a, row):
            e, is_seen = row
            if form == "product":
                new = jnp.log(jnp.exp(a - a.max()) @ jnp.exp(move)) + a.max() + e
            elif form == "before":
                new = lse(move + (a + e), 1)
            elif form == "inside":
                new = lse(a[:, None] + e + move, 0)
            else:
                new = e + lse(a[:, None] + move * (jnp.cos(e[0]) if form == "varying" else 1), 0)
            size = lse(new, 0)
            new = new - size if is_normalised else new
            return jnp.where(is_seen, new, a) if is_masked else new, (size, new)

        return total(lax.scan(step, start, (emissions, mask), reverse=reverse))

    def f(p):
        return jnp.sum(jax.vmap(one, (None, None, 0, 0))(*p, mask)) if batch else one(*p, mask)

    return f, (
        _normal(r, states),
        _normal(r, states, states),
        _normal(r, *batch, iterations, states),
    )


def _cell(r, kinds=4):
    """Over many rows, only the first two kinds are not chaotic."""
    return r.choice(
        [
            lambda *xs: jax.nn.logsumexp(jnp.stack(xs), 0) - 1,
            lambda *xs: jnp.min(jnp.stack(xs), 0),
            lambda *xs: jnp.log(1.5 + jnp.sin(sum((k + 1) * x for k, x in enumerate(xs)))),
            lambda *xs: 1 / jnp.sqrt(sum(x * x for x in xs)),
        ][:kinds]
    )


def rows(r, extra=0):
    """A table, by a scan of its cells inside a scan of its rows."""
    n, m, before, after = r.randint(2, 6) + extra, r.randint(2, 6), r.randint(0, 2), r.randint(0, 1)
    cell = _cell(r, 2 if extra else 4)
    shape, cost = r.choice([(), (), (2,)]), r.choice(["outer", "inner", "given"])
    starts = r.sample(range(before + after + 1), r.randint(1, before + after + 1))
    reverse, is_mapped = [r.random() < 0.25 for _ in range(2)], r.random() < 0.3
    is_all_used = r.random() < 0.5

    def f(p):
        a, b, given, first, gap = p

        def row(above, own):
            def step(left, x):
                here = x[0] + gap * own[0] + cell(left, *x[1:])
                return here, here

            costs = (own[0] - b) ** 2 if cost == "inner" else own[1]
            near = [above[k : k + m] for k in starts]
            near[0] = jnp.tanh(near[0] * gap + costs) if is_mapped else near[0]
            edge = above[0] + gap if before else own[0]
            last, cells = lax.scan(step, edge, (costs, *near), reverse=reverse[0])
            parts = [jnp.stack([edge] * before)] if before else []
            return jnp.concatenate([*parts, cells, *[jnp.ones((1, *shape))] * after]), (last, cells)

        costs = given if cost == "given" else (a[:, None] - b) ** 2
        found = lax.scan(row, first, (a, costs), reverse=reverse[1])
        return total(found if is_all_used else found[0])

    shapes = (n, *shape), (m, *shape), (n, m, *shape), (before + m + after, *shape), ()
    return f, tuple(_normal(r, *own) for own in shapes)


def strips(r):
    """A table so tall that a kernel fills it in strips, perhaps with a shorter one at the end."""
    return rows(r, r.randint(100, 130))


def table(r):
    """A table that is set cell by cell, by `fori_loop` or by Python."""
    n, m, cell, is_python = r.randint(9, 11), r.randint(10, 12), _cell(r), r.random() < 0.3
    is_looked_up = r.random() < 0.4
    others = [(-1, -1), (0, -2), (-1, 1), (0, 0), (1, 0), (0, 1)]
    offsets = [(-1, 0), (0, -1), *r.sample(others, r.randint(0, 2))]

    def f(p):
        def fill(i, j, t):
            return t.at[i, j].set(
                p[1][i * j % n if is_looked_up else i, j - 1]
                + cell(*(t[i + up, j + by] for up, by in offsets))
            )

        if not is_python:
            return total(
                lax.fori_loop(
                    1, n, lambda i, t: lax.fori_loop(2, m, lambda j, t: fill(i, j, t), t), p[0]
                )
            )
        t = p[0]
        for i in range(1, n):
            for j in range(2, m):
                t = fill(i, j, t)
        return total(t)

    return f, (_normal(r, n + 1, m + 1), _normal(r, n, m))


def stencil(r):
    shape = r.choice([(130,), (12, 13), (8, 8, 9)])
    form, iterations = r.choice(["roll", "pad", "joined", "interior"]), r.randint(2, 7)
    moves = [(r.choice([1, -1, 2 * (len(shape) == 1) or 1]), k) for k in range(len(shape))]
    moves += [(-moves[0][0], r.randrange(len(shape)))]
    inner, fill = (
        (slice(2, -2),) * len(shape) if len(shape) == 1 else (slice(1, -1),) * len(shape),
        r.choice([0.0, 0.3]),
    )

    def shifted(u, by, axis):
        n = shape[axis]
        if form == "roll":
            return jnp.roll(u, by, axis)
        if form == "interior":
            own = inner[axis]
            return u[(*inner[:axis], slice(own.start + by, n + own.stop + by), *inner[axis + 1 :])]
        if form == "pad":
            spans = [
                slice(2 + by * (k == axis), 2 + by * (k == axis) + m) for k, m in enumerate(shape)
            ]
            return jnp.pad(u, 2, constant_values=fill)[tuple(spans)]
        kept, edge = (
            lax.slice_in_dim(u, *span, axis=axis) for span in ((abs(by), n), (0, abs(by)))
        )
        return jnp.concatenate([kept, jnp.full_like(edge, fill)][:: np.sign(by)], axis)

    def f(p):
        def step(u, _):
            near = [shifted(u, *move) for move in moves]
            change = 0.1 * p[1] * sum(near) + 0.1 * jnp.sin(near[0]) * near[-1]
            return u.at[inner].add(change) if form == "interior" else u + change, u.ravel()[7]

        return total(lax.scan(step, p[0], length=iterations))

    return f, (_normal(r, *shape), _normal(r))


def sparse(r):
    """Each iteration changes a few entries of a large array, at indices that repeat or stray."""
    shape, iterations = r.choice([(20,), (20, 3)]), r.randint(4, 30)
    indices = np.array([[r.choice([0, 1, 5, -1, 19, 25]) for _ in "ab"] for _ in range(iterations)])
    kinds = [r.choice(["add", "set", "subtract", "window"]) for _ in range(r.randint(1, 3))]
    is_read_late = r.random() < 0.5

    def f(p):
        def step(x, at):
            old = x
            change = jnp.tanh(x[at[0]] * p[1] - p[2][at[1]] + x[at[1]])
            for k, kind in enumerate(kinds):
                if kind == "window":
                    x = lax.dynamic_update_index_in_dim(x, change, at[k % 2], 0)
                else:
                    x = getattr(x.at[at[k % 2]], kind)(change * (k + 1) + 0.1 * x[at[0]])
            return x, change + (old[at[1] - 1] + x[3] if is_read_late else 0)

        return total(lax.scan(step, p[0], indices))

    return f, (_normal(r, *shape), _normal(r), _normal(r, *shape))


_SOLVES = [
    jnp.linalg.solve,
    lambda s, y: jnp.linalg.inv(s) @ y,
    lambda s, y: linalg.cho_solve((jnp.linalg.cholesky(s), True), y),
    lambda s, y: linalg.cho_solve(linalg.cho_factor(s), y),
    lambda s, y: linalg.solve(s, y, assume_a="pos"),
    lambda s, y: linalg.lu_solve(linalg.lu_factor(s[::-1]), y[::-1]),
]


def kalman(r):
    n, m, solve = r.randint(2, 4), r.randint(2, 3), r.choice(_SOLVES)
    is_structured, is_symmetrised, lanes = r.random() < 0.5, r.random() < 0.5, r.choice([0, 0, 17])

    def one(move, see, noise, ys):
        move = jnp.eye(n) * move[0, 0] + 0.1 * jnp.eye(n, k=1) if is_structured else move / 2
        see = jnp.eye(m, n) if is_structured else see

        def step(state, y):
            mean, cov = move @ state[0], move @ state[1] @ move.T + jnp.eye(n)
            spread = see @ cov @ see.T + 2 * jnp.eye(m) + noise / 9
            gain = solve(spread, see @ cov).T
            cov = cov - gain @ see @ cov
            cov = (cov + cov.T) / 2 if is_symmetrised else cov
            return (mean + gain @ (y - see @ mean), cov), jnp.linalg.slogdet(spread)[1]

        return total(lax.scan(step, (jnp.zeros(n), jnp.eye(n)), ys))

    def f(p):
        return jnp.sum(jax.vmap(one, (0, None, None, 0))(*p)) if lanes else one(*p)

    batch = (lanes,) * bool(lanes)
    return f, (
        _normal(r, *batch, n, n),
        _normal(r, m, n),
        _normal(r, m, m),
        _normal(r, *batch, 5, m),
    )


def network(r):
    width, batch, iterations = r.randint(2, 6), r.choice([(), (3,)]), r.randint(3, 9)
    is_twice, reverse = r.random() < 0.5, r.random() < 0.3

    def f(p):
        def step(h, x):
            new = jnp.tanh(h @ p[0] + x)
            return jnp.sin(new @ p[0].T) if is_twice else new, h

        return total(lax.scan(step, p[1][0], p[1], reverse=reverse))

    return f, (_normal(r, width, width) / 2, _normal(r, iterations, *batch, width))


def bodies(r):
    count, power = r.randint(2, 4), r.choice([1.5, 0.5, -1.5, 2.0, 2.5])

    def f(p):
        def step(x, _):
            apart = x[:, None] - x[None]
            pull = p[1] / (0.3 + jnp.sum(apart**2, -1)) ** power
            return x + 0.01 * jnp.sum(pull[..., None] * apart, 1), None

        return total(lax.scan(step, p[0], length=4)[0])

    return f, (_normal(r, count, 2), _normal(r, count))


def linear(r):
    """A recurrence with varying coefficients, in the ordinary or the max-plus semiring."""
    width, iterations, reverse = r.randint(1, 3), r.randint(3, 12), r.random() < 0.3
    step = r.choice(
        [
            lambda x, a: jnp.tanh(a) @ x + a[0],
            lambda x, a: jnp.cos(a[0]) * x + jnp.sin(a[-1]),
            lambda x, a: jnp.max(x[:, None] + a, 0),
            lambda x, a: jnp.max(x[:, None] + (jnp.round(a) + (a - lax.stop_gradient(a))), 0),
            lambda x, a: jax.nn.logsumexp(x + a, 1),
        ]
    )

    def f(p):
        return total(lax.scan(lambda x, a: (step(x, a), x * x), *p, reverse=reverse))

    return f, (_normal(r, width).round(), _normal(r, iterations, width, width))


#: For each maker, the decisions that it forces, and the rules that it is to reach.
MAKERS = {
    chain: ({"scale": True}, {"scaled"}),
    rows: ({"wavefront": True}, {"wavefront"}),
    strips: ({"wavefront": True, "kernel": True}, {"wavefront"}),
    table: ({"wavefront": True, "reroll": True}, {"table-rows", "wavefront"}),
    stencil: ({"close": False}, {"C5"}),
    sparse: ({"scalars": False}, {"sparse-update"}),
    kalman: ({}, {"small-algebra"}),
    network: ({"products_after": True, "scalars": False}, {"late-product"}),
    bodies: ({"scalars": True}, {"scalars"}),
    linear: ({"parallel": True, "scale": False, "close": False}, {"associative"}),
}
