"""Log densities and losses whose rows can be summarised, from several fields and in many spellings.

Each takes a vector `p` of `SIZE` numbers, and names the columns that it needs.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp, xlog1py, xlogy

SIZE = 40
DENSITIES = {}


def density(f):
    DENSITIES[f.__name__] = f
    return f


def data_for(f, rows, seed=0):
    r = np.random.default_rng(seed)
    seen = r.random(rows) < 0.8
    columns = {
        "x": r.normal(size=(rows, 3)),
        "y": r.normal(1, 2, rows),
        "t": r.uniform(0, 3, rows),
        "ys": r.normal(size=(rows, 3)),
        "panel": r.normal(size=(rows // 8, 8)),
        "w": r.gamma(3, 1, rows),
        "share": r.beta(2, 3, rows),
        "shares": r.dirichlet([1, 2, 3], rows),
        "g": r.integers(0, 8, rows),
        "h": r.integers(0, 5, rows),
        "yes": r.random(rows) < 0.4,
        "k": r.poisson(3, rows),
        "dummies": r.integers(0, 2, (rows, 3)).astype(float),
        "seen": seen,
        "gappy": np.where(seen, r.normal(size=rows), np.nan),
    }
    return {name: columns[name] for name in list(inspect.signature(f).parameters)[1:]}


@density
def weighted_least_squares(p, x, y, w):
    r = y - x @ p[:3] - p[3]
    return 0.5 * jnp.mean(w * r * r)


@density
def known_errors(p, t, y, w):
    return stats.norm.logpdf(y, jnp.polyval(p[:4], t), jnp.exp(p[4]) / jnp.sqrt(w)).sum()


@density
def seasons(p, t, y):
    basis = jnp.stack([f(2 * jnp.pi * k * t) for k in (1, 2) for f in (jnp.sin, jnp.cos)])
    r = jnp.einsum("k,kn->n", p[:4], basis) - y
    return r @ r


@density
def varying_slopes(p, x, y, g):
    slopes = p[24:27] + jnp.exp(p[27]) * p[:24].reshape(8, 3)
    return jnp.sum(stats.norm.logpdf(y, jnp.sum(x * slopes[g], axis=1), jnp.exp(p[28])))


@density
def crossed_effects(p, t, y, g, h):
    return jnp.linalg.norm(y - p[:8][g] - p[8:13][h] * t - p[13])


@density
def unequal_variances(p, t, y, g):
    sigma = jax.nn.softplus(p[:8])[g]
    return jnp.sum(-0.5 * ((y - p[8] - p[9] * t) / sigma) ** 2 - jnp.log(sigma))


@density
def by_rows(p, x, y, g):
    def one(x, y, g):
        return stats.norm.logpdf(y, jnp.dot(x, p[:3]) + p[3:11][g], 1.5)

    return jax.vmap(one)(x, y, g).sum()


@density
def in_a_scan(p, t, y):
    return lax.scan(lambda s, row: (s + (row[1] - p[0] - p[1] * row[0]) ** 2, None), 0.0, (t, y))[0]


@density
def one_hot_design(p, y, g):
    return jnp.sum(jnp.square(jax.nn.one_hot(g, 8) @ p[:8] - y))


@density
def two_way_table(p, panel):
    return jnp.sum(stats.norm.logpdf(panel, p[:8], jnp.exp(p[8:16])))


@density
def mean_reverting(p, y):
    phi = jnp.tanh(p[1])
    return stats.norm.logpdf(y[1:], p[0] + phi * (y[:-1] - p[0]), jnp.exp(p[2])).sum()


@density
def vector_autoregression(p, ys):
    return jnp.sum(((ys[1:] - ys[:-1] @ p[:9].reshape(3, 3) - p[9:12]) / jnp.exp(p[12:15])) ** 2)


@density
def multivariate_normal(p, ys):
    a = p[3:12].reshape(3, 3)
    return stats.multivariate_normal.logpdf(ys, p[:3], a @ a.T + jnp.eye(3)).sum()


@density
def quadratic_form(p, ys):
    a, r = p[3:12].reshape(3, 3), ys - p[:3]
    return jnp.sum((r @ (a @ a.T)) * r)


@density
def with_gaps(p, t, gappy, seen):
    y = jnp.where(seen, gappy, 0)
    return jnp.where(seen, stats.norm.logpdf(y, p[0] + p[1] * t, jnp.exp(p[2])), 0).sum()


@density
def masked_residuals(p, t, y, seen):
    return jnp.sum(jnp.where(seen, y - p[0] * t - p[1], 0) ** 2)


@density
def log_normal(p, w, g):
    return jnp.sum(stats.norm.logpdf(jnp.log(w), p[:8][g], jnp.exp(p[8])) - jnp.log(w))


@density
def proportions(p, share):
    return stats.beta.logpdf(share, jnp.exp(p[0]), jnp.exp(p[1])).sum()


@density
def compositions(p, shares):
    return jnp.sum(xlogy(jnp.exp(p[:3]) - 1, shares)) - len(shares) * gammaln(jnp.exp(p[:3])).sum()


@density
def gamma_by_group(p, w, g):
    return stats.gamma.logpdf(w, jnp.exp(p[8]), scale=jnp.exp(p[:8])[g]).sum()


@density
def censored_lifetimes(p, w, yes, g):
    rate = jnp.exp(p[:8][g])
    return jnp.sum(jnp.where(yes, jnp.log(rate) - rate * w, -rate * w))


@density
def exposures(p, k, w, g, h):
    return stats.poisson.logpmf(k, w * jnp.exp(p[:8][g] + p[8:13][h])).sum()


@density
def offsets(p, k, w, dummies):
    eta = dummies @ p[:3] + jnp.log(w)
    return jnp.sum(k * eta - jnp.exp(eta))


@density
def directions(p, y):
    return stats.vonmises.logpdf(y - p[0], jnp.exp(p[1])).sum()


@density
def overdispersed(p, k, h):
    r, chance = jnp.exp(p[5]), jax.nn.sigmoid(p[:5])[h]
    return jnp.sum(gammaln(k + r) - gammaln(r) + xlogy(r, chance) + xlog1py(1.0 * k, -chance))


@density
def extra_zeros(p, k):
    poisson = jax.nn.log_sigmoid(-p[0]) + stats.poisson.logpmf(k, jnp.exp(p[1]))
    return jnp.sum(jnp.where(k == 0, jnp.logaddexp(jax.nn.log_sigmoid(p[0]), poisson), poisson))


@density
def matches(p, g, h, yes):
    return jnp.sum(stats.norm.logcdf(jnp.where(yes, 1, -1) * (p[g] - p[h])))


@density
def choices(p, dummies, h):
    logits = dummies @ p[:15].reshape(3, 5) + p[15:20]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), h[:, None], axis=1).mean()


@density
def ratings(p, g, h):
    below = jax.nn.sigmoid(jnp.cumsum(jnp.exp(p[8:12])) - p[:8][g, None])
    chances = jnp.diff(jnp.pad(below, ((0, 0), (1, 1)), constant_values=(0, 1)), axis=1)
    return jnp.log(chances[jnp.arange(len(h)), h]).sum()


@density
def latent_classes(p, dummies):
    logits = p[:6].reshape(2, 3)
    each = dummies @ jax.nn.log_sigmoid(logits).T + (1 - dummies) @ jax.nn.log_sigmoid(-logits).T
    return logsumexp(each + jax.nn.log_softmax(p[6:8]), axis=1).sum()


@density
def weighted_survey(p, g, yes, w):
    return w @ stats.bernoulli.logpmf(yes, jax.nn.sigmoid(p[g]))


@density
def sums_by_column(p, ys):
    return jnp.sum(jnp.log(jnp.sum((ys - p[:3]) ** 2, axis=0)))


@density
def recaptures(p, dummies):
    def step(chances, seen):
        alive, dead = chances[0] * survival, chances[1] + chances[0] * (1 - survival)
        return (alive * jnp.where(seen > 0, found, 1 - found), dead * (1 - seen)), None

    survival, found = jax.nn.sigmoid(p[:2])
    start = jnp.ones(len(dummies), p.dtype), jnp.zeros(len(dummies), p.dtype)
    return jnp.log(sum(lax.scan(step, start, dummies.T)[0])).sum()


@density
def count_regression(p, x, k):
    """Only its costliest part has equal rows."""
    r, eta = jnp.exp(p[3]), x @ p[:3]
    return jnp.sum(gammaln(k + r) - gammaln(r) + k * eta - (k + r) * jnp.log(r + jnp.exp(eta)))
