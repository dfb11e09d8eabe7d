"""A program that is translated for PyTorch or CasADi has JAX's value and gradient."""

import importlib
import pickle
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator import generate
from jax import lax
from support import noise

from workbench.api.subject import Subject
from workbench.diagnostics.agreement import as_numbers
from workbench.experiments.rivals.portable import Unsupported, portable
from workbench.experiments.rivals.systems import SYSTEMS
from workbench.gallery import EXAMPLES

X, PICKS = noise(0, 4, 4), np.array([3, 0, 3, -1, 9])
IMAGES = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}


def spd(x):
    return x @ x.T + jnp.eye(len(x))


def backwards(x, k):
    def step(state, row):
        return (jnp.sin(state[0] * row) + x[state[1], 1], state[1] - 1), state[0] * row

    return lax.scan(step, (x[0, :2], 3), x[:, 2:], reverse=True)[1]


def prime_length(x, k):
    def step(s, i):
        s = 0.9 * jnp.cos(s * x[0, 0] + i / 50)
        return s, jnp.stack([s * x[1, 1], s])

    return lax.scan(step, x[2, 2], jnp.arange(223.0), reverse=True)[1]


def few_parameters(x, k):
    a, b = x[0, :2]
    step = lambda s, i: (jnp.cos(s[::-1] * a + i / 9), s * b)  # noqa: E731
    last, rows = lax.scan(step, x[1, :2], jnp.arange(23.0), reverse=True)
    return last * rows


def branch(x, k):
    return lax.cond(x[0, 0] > -99, lambda: x * x, lambda: x + 1)


#: Of a matrix, and of integers that are not known in advance.
BOTH = {
    "functions": lambda x, k: jnp.cbrt(x) + jax.nn.gelu(x) + jax.nn.softplus(x) + jax.nn.sigmoid(x),
    "pieces": lambda x, k: (
        jnp.clip(x, -0.3, 0.4) * jnp.floor(3 * x) + jax.nn.relu(x) % 0.3 + abs(x)
    ),
    "integers": lambda x, k: x * (k[:4] // 2 - k[3] % 3 + (k[0] > 2)) + (3 * x).astype(int),
    "broadcasts": lambda x, k: (
        x[:, None, :2] * x[None, 1:, 2:] + x[0, :2] + jnp.outer(x[0], x[1])[0, 1]
    ),
    "reductions": lambda x, k: x.max(0) * x[:3].prod(0) + x.min() + jnp.any(x > 1, 1) + x.var(1),
    "products": lambda x, k: jnp.einsum(
        "bij,bkj->bki", x.reshape(2, 2, 4), x.reshape(2, 2, 4) ** 2
    ),
    "transposed": lambda x, k: jnp.einsum("ji,kj->ik", x[:, :3], x[:2]) + (x[0] @ x) @ x[1],
    "tensors": lambda x, k: jnp.einsum("ijk,lj->ikl", x.reshape(2, 4, 2), x[:3]),
    "moves": lambda x, k: jnp.roll(x, 1, 1)[::-1, ::2].T @ jnp.tile(x[:2, :1], (2, 3)),
    "pad": lambda x, k: lax.pad(x, x[0, 0], [(1, -1, 1), (0, 2, 0)]),
    "cumulative": lambda x, k: x.cumsum(0) + lax.cumprod(x, 1, True) + lax.cumlogsumexp(x, 0),
    "rows": lambda x, k: (
        x.at[k].get(mode="clip") + x[k[0]] + x.at[k].get(mode="fill", fill_value=2.0)
    ),
    "columns": lambda x, k: x[:, k[:4]] * x[k[:4], k[:4]] + x[:, PICKS[:4]].sum(),
    "along an axis": lambda x, k: jnp.take_along_axis(x, k[:4, None] % 4, 1),
    "windows": lambda x, k: (
        lax.dynamic_slice(x, (k[4], k[1]), (2, 3)) * lax.dynamic_slice(x, (k[0], 0), (2, 4))[:, 1:]
    ),
    "updates": lambda x, k: lax.dynamic_update_slice(x, x[:2, :2] ** 2, (k[1], k[0])),
    "add": lambda x, k: x.at[k].add(x[0] ** 2).at[k[0], 1].subtract(x[1, 1]).at[PICKS].add(x[2]),
    "set": lambda x, k: (
        x.at[k[np.array([0, 1, 4])]].set(x[:3] ** 2).at[k[4], 1].set(5.0).at[:, k[0]].set(x[0])
    ),
    "segments": lambda x, k: jax.ops.segment_sum(x, k[:4], 4),
    "softmax": lambda x, k: jax.nn.softmax(x, 0) + jax.nn.log_softmax(x) + jax.nn.logsumexp(x, 0),
    "mapped softmax": lambda x, k: jax.vmap(jax.nn.log_softmax, 1)(x) + jnp.logaddexp(x, x[0]),
    "norms": lambda x, k: jnp.linalg.norm(x, axis=0, keepdims=True) + jnp.linalg.norm(x[0], 1),
    "solve": lambda x, k: (
        jnp.linalg.solve(spd(x), x[:, :2]).sum(1) + jnp.linalg.solve(spd(x), x[0])
    ),
    "mapped solve": lambda x, k: jax.vmap(lambda b: jnp.linalg.solve(spd(x) + x, b))(x),
    "determinants": lambda x, k: jnp.linalg.det(x) * jnp.linalg.slogdet(x)[1] + jnp.linalg.inv(x),
    "cholesky": lambda x, k: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(spd(x)), x),
    "sort": lambda x, k: jnp.sort(x, 0) * jnp.argsort(x[0]),
    "switch": lambda x, k: lax.switch(k[0] - 2, [jnp.sin, jnp.cos, jnp.exp], x),
    "checkpoint": lambda x, k: jax.checkpoint(jnp.sin)(x),
    "no derivative": lambda x, k: k * 1.0,
    "empty loop": lambda x, k: lax.scan(lambda s, _: (s * s, None), x, length=0)[0],
    **{f.__name__: f for f in (backwards, prime_length, few_parameters, branch)},
}
ONLY_TORCH = {
    "while": lambda x, k: x * lax.while_loop(lambda n: n < k[4], lambda n: 2 * n + 1, k[1]),
    "special": lambda x, k: lax.lgamma(x * x) + jnp.round(3 * x) * x * x.argmax(),
    "convolution": lambda x, k: lax.conv_general_dilated(
        x.reshape(1, 4, 2, 2), x.reshape(2, 2, 2, 2) ** 2, (2, 1), "SAME", **IMAGES
    ),
    "pooling": lambda x, k: (
        lax.reduce_window(
            x.reshape(1, 4, 4, 1), -np.inf, lax.max, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"
        )
        + lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), "VALID")[..., None]
    ),
}


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """`test_rivals.py` compiles. Here the same graphs and the same source are only interpreted."""
    monkeypatch.setattr("shutil.which", lambda _: None)


def check(name, f, args, twin=None, tolerance=1e-9, compiler=lambda **_: lambda f: f):
    system = SYSTEMS[name]
    package = pytest.importorskip(system.package)
    module = importlib.import_module(f"workbench.experiments.rivals.{system.module}")
    program = pickle.loads(pickle.dumps(portable(Subject(f, args, 0), system.calls)))
    want, causes = as_numbers(jax.jit(jax.value_and_grad(twin or f))(*args)), []
    for way in (ways := module.ways(program)):
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(package, "compile", compiler, raising=False)
                built = module.build(program, **way.options)
        except Unsupported as error:
            causes.append(error)
            continue
        for x, y in zip(built.as_numpy(built.call()), want, strict=True):
            scale = tolerance * np.abs(y).max()
            np.testing.assert_allclose(x.reshape(y.shape), y, tolerance, scale, err_msg=str(way))
    if len(causes) == len(ways):
        raise causes[0]


@pytest.mark.parametrize(
    ("name", "case"), [*product(SYSTEMS, BOTH), *product(["pytorch", "torch-compile"], ONLY_TORCH)]
)
def test_each_operation(name, case):
    def f(x, k):
        y = (BOTH | ONLY_TORCH)[case](x, k)
        return jnp.sum(jnp.sin(y) * noise(1, *y.shape))

    check(name, f, (jnp.asarray(X), jnp.asarray(PICKS)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize(
    "example", "cartpole hmc springs factors alignment dosing arm learner".split()
)
def test_the_gallery(name, example):
    check(name, *EXAMPLES[example].at(next(iter(EXAMPLES[example].sizes))))


def test_a_block_that_is_first_called_with_a_constant_is_right_later():
    def f(x):
        def row(i, s):
            return lax.fori_loop(0, 90, lambda j, s: jnp.sin(s + x * (i + (j > 0))), s)

        return lax.fori_loop(0, 3, row, x)

    traced = partial(pytest.importorskip("torch").compile, backend="eager")
    check("torch-compile", f, (jnp.asarray(0.3),), compiler=traced)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_generated_programs(seed):
    _, _, f, args, _ = generate(seed)
    for name in SYSTEMS:
        check(name, f, tuple(args), tolerance=1e-7)


@pytest.mark.parametrize("name", SYSTEMS)
def test_float32_and_a_tree_of_arguments(name):
    def f(params, data):
        return jnp.sum(jnp.tanh(data @ params["w"] + params["b"]) ** 2)

    with jax.enable_x64(False):
        check(name, f, ({"w": jnp.asarray(X), "b": 0.5}, np.float32(X)), tolerance=1e-5)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: jnp.linalg.eigvalsh(spd(x)).sum(), "no spelling for eigh"),
        (lambda x: abs(jnp.fft.fft(x)).sum(), "values of the type complex"),
        (lambda x: jnp.sum(x * jax.random.normal(jax.random.key(0), 4)), "random numbers"),
        (
            lambda x: (g := jax.custom_jvp(jnp.sin), g.defjvps(lambda t, *_: t), g(x).sum())[2],
            "rule",
        ),
    ],
)
@pytest.mark.parametrize("name", ["pytorch", "casadi"])
def test_what_cannot_be_translated_is_named(name, f, cause):
    with pytest.raises(Unsupported, match=cause):
        check(name, f, (jnp.asarray(X),))
