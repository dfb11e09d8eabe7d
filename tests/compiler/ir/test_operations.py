"""Every fact in the table of operations, against JAX. A new entry is tested with no change here,
unless it works on whole arrays: then `SAMPLES` needs a call of it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p
from support import assert_close, config, noise

import workbench as wb
from workbench.compiler.cost import target
from workbench.compiler.frontend.jaxprs import capture
from workbench.compiler.frontend.python.doubles import in_double
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Opaque, Region, Type, Value
from workbench.compiler.ir.table import (
    TABLE,
    Derivative,
    calls_host,
    definition,
    draws,
    everywhere,
    following_axis,
    is_singular,
    linear_operands,
    positions,
)
from workbench.compiler.passes.autodiff.segments import with_segments
from workbench.compiler.passes.loops.transforms.batching import Batcher
from workbench.compiler.rewrite import Context

A, B, ROW = noise(0, 3, 4), noise(1, 3, 4), noise(2, 4)
SQUARE = A @ A.T + np.eye(3)
AT, BITS = np.int32(1), np.arange(1, 5)

#: A call that gives each operation that is not elementwise.
SAMPLES = {
    "reshape": (lambda x: x.reshape(3, 2, 2), A),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (3, 4), (0, 1)), A[:, :1]),
    "transpose": (jnp.transpose, A),
    "reverse": (lambda x: lax.rev(x, [1]), A),
    "iota": (lambda: lax.iota(float, 5000),),
    "slice": (lambda x: lax.slice(x, (0, 1), (3, 4), (1, 2)), A),
    "concat": (lambda x, y: lax.concatenate([x, y], 1), A, B),
    "window": (lambda x, k: lax.dynamic_slice(x, (k, k), (2, 2)), A, AT),
    "update": (lambda x, y, k: lax.dynamic_update_slice(x, y, (k, k)), A, B[:2, :2], AT),
    "sum": (lambda x: x.sum(1), A),
    "prod": (lambda x: x.prod(1), A),
    "amax": (lambda x: x.max(1), A),
    "amin": (lambda x: x.min(1), A),
    "any": (lambda x: x.any(1), A > 0),
    "all": (lambda x: x.all(1), A > -1),
    "dot": (jnp.matmul, A, B.T),
    "cumsum": (lambda x: lax.cumsum(x, 1), A),
    "cumprod": (lambda x: lax.cumprod(x, 1), A),
    "cummax": (lambda x: lax.cummax(x, 1), A),
    "cummin": (lambda x: lax.cummin(x, 1), A),
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x, 1), A),
    "argmax": (lambda x: x.argmax(1), A),
    "argmin": (lambda x: x.argmin(1), A),
    "nextafter": (lax.nextafter, A, B),
    "in_double": (lambda x, y: in_double(jnp.less, x, y, dtype=bool), 0.5, 2.0),
    "tile": (lambda x: lax.tile(x, (1, 2)), A),
    "reduce_window_sum": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "VALID"), A),
    "gather": (lambda x, k: x[k, k], A, np.array([2, 0, 2])),
    "pad": (lambda x, y: lax.pad(x, y, [(0, 0, 0), (1, 2, 1)]), A, 0.5),
    "scatter": (lambda x, y, k: x.at[k].set(y), A, ROW, AT),
    "scatter-add": (lambda x, y, k: x.at[k].add(y), A, ROW, AT),
    "scatter-sub": (lambda x, y, k: x.at[k].subtract(y), A, ROW, AT),
    "cholesky": (jnp.linalg.cholesky, np.stack([SQUARE, 2 * SQUARE])),
    "triangular_solve": (lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True), SQUARE, A),
    "lu": (lambda a: lax.linalg.lu(a)[0], SQUARE),
    "custom_linear_solve": (jnp.linalg.solve, SQUARE, A),
    "sort": (jnp.sort, A),
    "conv_general_dilated": (jnp.convolve, ROW, A[0, :2]),
    "dot_general": (jnp.matmul, A + 1j * B, B.T + 0j),
    "complex": (lax.complex, A, B),
    "conj": (lax.conj, A + 1j * B),
    "real": (lax.real, A + 1j * B),
    "imag": (lax.imag, A + 1j * B),
    "fft": (jnp.fft.irfft, A + 1j * B),
    "scatter-mul": (lambda x, y, k: x.at[k].multiply(y), A, ROW, AT),
    "scatter-min": (lambda x, y, k: x.at[k].min(y), A, ROW, AT),
    "scatter-max": (lambda x, y, k: x.at[k].max(y), A, ROW, AT),
    "optimization_barrier": (lax.optimization_barrier, A),
    "bitcast_convert_type": (lambda x: lax.bitcast_convert_type(x, "int64"), A),
    **{name: (getattr(lax, name), BITS) for name in ("clz", "population_count")},
    **{
        name: (getattr(lax, name), BITS, BITS)
        for name in ("shift_left", "shift_right_arithmetic", "shift_right_logical")
    },
    "threefry2x32": (lambda k: threefry2x32_p.bind(k, k, k, k)[0], np.arange(3, dtype="uint32")),
    "rng_uniform": (lambda a, b: lax.rng_uniform(a, b, (3,)), 0.0, 1.0),
}
#: Those that have no arrays of numbers to test them on, or that not every release of JAX has.
UNSAMPLED = {
    *(kind for kind in TABLE if kind.startswith("random_") or TABLE[kind].calls_host),
    *("iota_2x32_shape", "platform_index", "log2", "dft", "patches"),
}
#: Those that only passes make, with their parameters and operands.
MADE = {
    "take": ({"axis": 1}, A, np.array([3, 0, 3])),
    "any_member": ({"is_scalar": False}, A > 1),
    "masked": ({}, np.True_, A, B),
    "everywhere": ({}, A > -1),
    "is_in_range": ({}, A, A[:, 0]),
    "is_well_conditioned": ({}, A),
}
#: `test_formulas.py` checks what the table states of these against the runtime.
CALLS = {kind for kind, entry in TABLE.items() if entry.code and not entry.infer}
#: The parameters of elementwise operations.
PARAMS = {
    "integer_pow": [{"y": 3}, {"y": -2}, {"y": 0}],
    "round": [{"rounding_method": 1}],
    "convert": [{"dtype": np.dtype("float32")}],
}
ON_INTEGERS = {"quotient", "and", "or", "xor", "not"}

HARD = [-1e3, -2.0, -1.0, -0.4, 0.0, 0.3, 1.0, 2.0, 2.5, 1e3]
ELEMENTWISE = [
    pytest.param(kind, params, id=f"{kind}{params or ''}")
    for kind, entry in TABLE.items()
    if entry.elementwise
    for params in PARAMS.get(kind, [{}])
]
DIFFERENTIABLE = [x for x in ELEMENTWISE if TABLE[x.values[0]].partials is not Derivative.ZERO]
WHOLE = [kind for kind in (*SAMPLES, *MADE) if not TABLE[kind].is_pinned]


def made(kind, params, *arrays):
    arrays = list(map(np.asarray, arrays))
    args = [Value(Type(x.shape, x.dtype), active=x.dtype.kind == "f") for x in arrays]
    return Builder(verbatim=True).emit(kind, *args, **params).op, arrays


def on_a_grid(kind, params, points=HARD):
    """The operation, and operands that hold every combination of the points."""
    entry = TABLE[kind]
    own = [[-7, -1, 0, 2, 9] if kind in ON_INTEGERS else points] * len(entry.operands)
    own[: entry.is_flagged] = [[False, True]] * entry.is_flagged
    if kind == "polygamma":
        own[0] = [0.0, 1.0, 2.0]
    return made(kind, params, *zip(*itertools.product(*own), strict=True))


def sample(kind):
    """The operation, and its operands."""
    if kind in MADE:
        return made(kind, *MADE[kind])
    f, *args = SAMPLES[kind]
    body = capture("f", jax.make_jaxpr(f)(*args), [None] * len(args), [False] * len(args)).body
    op = next(op for op in reversed(body.ops) if definition(op).kind == kind)
    arrays = list(map(np.asarray, as_function(body.ops, body.params, op.args)(*args)))
    op.args = [Value(x.type, active=x.type.is_float) for x in op.args]
    mark_activity(Region([], [op], []))
    return op, arrays


def function_of(op, is_coarsened=False):
    region = Region(op.args, [op], op.results[:1])
    if is_coarsened:
        region = with_segments(region, Context(config(), target.current()))
    run = as_function(region.ops, region.params, region.results)
    return lambda *args: run(*args)[0]


def tangent(f, arrays, k, seed=None):
    seed = jnp.ones_like(arrays[k]) if seed is None else seed
    return jax.jvp(lambda x: f(*arrays[:k], x, *arrays[k + 1 :]), (arrays[k],), (seed,))[1]


def partial_of(op, k, is_coarsened):
    """A segment's own derivative runs only if just its active operands move."""
    args = [Value(x.type, active=n == k) for n, x in enumerate(op.args)]
    f = function_of(Builder(verbatim=True).emit(op.kind, *args, **op.params).op, is_coarsened)
    return jax.jit(lambda *xs: tangent(f, xs, k))


def floats(arrays):
    return [k for k, x in enumerate(arrays) if x.dtype.kind == "f"]


def in_domain(op, arrays):
    with np.errstate(all="ignore"):
        return np.broadcast_to(definition(op).domain(*arrays, **op.params), arrays[0].shape)


def test_every_entry_is_complete_and_is_tested():
    whole = {kind for kind, entry in TABLE.items() if not entry.elementwise}
    assert whole - CALLS == {*SAMPLES, *MADE, *UNSAMPLED}
    for kind, entry in TABLE.items():
        assert entry.code or not (entry.infer or entry.primitives), f"{kind} cannot be emitted"
        assert entry.meaning or kind not in CALLS, f"{kind} has no formula"
        if not isinstance(entry.partials, Derivative):
            assert entry.elementwise and len(entry.partials) == len(entry.operands), kind
        if entry.partials is Derivative.LINEAR and not entry.is_transparent:
            assert entry.linear or entry.scales, f"{kind} does not say what it is linear in"
        if entry.combines:
            assert TABLE[entry.combines].identity, f"{kind} has no value for no terms"


@pytest.mark.parametrize(("kind", "params"), ELEMENTWISE)
def test_an_elementwise_operation_is_read_folded_and_typed_as_it_runs(kind, params):
    op, arrays = on_a_grid(kind, params)
    entry, want = TABLE[kind], jax.jit(function_of(op))(*arrays)
    assert op.result.type == Type(want.shape, want.dtype)
    if entry.fold:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(entry.fold(*arrays, **params), want, rtol=1e-13)
    if entry.primitives and "rt." not in entry.code:
        jaxpr, count = jax.make_jaxpr(function_of(op))(*arrays), len(arrays)
        read = capture("f", jaxpr, [None] * count, [False] * count).body
        assert kind in [x.kind for x in read.ops]
    if entry.commutes:
        np.testing.assert_array_equal(function_of(op)(*arrays[::-1]), want)
    if entry.identity:
        x = arrays[0] > 0 if kind in ON_INTEGERS else arrays[0]
        other = np.full_like(x, entry.identity(x.dtype))
        np.testing.assert_array_equal(function_of(made(kind, params, x, other)[0])(x, other), x)


@pytest.mark.parametrize(("kind", "params"), DIFFERENTIABLE)
@pytest.mark.sweep
def test_the_partials_are_finite_in_the_domain_and_are_jaxs(kind, params, rtol):
    op, arrays = on_a_grid(kind, params, np.array(HARD, jnp.zeros(()).dtype))
    inside = in_domain(op, arrays)
    assert inside.any()
    for k in floats(arrays)[kind == "polygamma" :]:
        got, want = (partial_of(op, k, x)(*arrays) for x in (True, False))
        assert np.isfinite(got[inside]).all()
        known = np.isfinite(want) & inside
        np.testing.assert_allclose(got[known], want[known], rtol=10 * rtol, atol=rtol / 100)


@pytest.mark.parametrize(
    ("kind", "params"),
    [x for x in DIFFERENTIABLE if TABLE[x.values[0]].partials is not Derivative.BY_JAX],
)
@pytest.mark.sweep
def test_the_partials_keep_their_range_where_jaxs_do(kind, params):
    def partials(dtype, is_coarsened):
        points = np.float32([-1e30, -1e-30, 1e-30, 1e-15, 0.7, 1e15, 1e30]).astype(dtype)
        op, arrays = on_a_grid(kind, params, points)
        return np.array([partial_of(op, k, is_coarsened)(*arrays) for k in floats(arrays)])

    exact, theirs, ours = partials(float, False), *(partials("f", x) for x in (False, True))
    is_right = np.isfinite(theirs) & np.isclose(theirs, exact, rtol=1e-5, atol=0)
    np.testing.assert_allclose(ours[is_right], exact[is_right], rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "params"),
    [x for x in ELEMENTWISE if x not in DIFFERENTIABLE and x.id not in ON_INTEGERS],
)
def test_what_has_no_derivative_has_none_in_jax(kind, params):
    op, arrays = on_a_grid(kind, params)
    if op.result.type.is_float:
        assert not any(tangent(function_of(op), arrays, k).any() for k in floats(arrays))
    assert not op.result.active


@pytest.mark.parametrize(("kind", "params"), DIFFERENTIABLE)
@pytest.mark.sweep
def test_an_untaken_elementwise_operation_adds_nothing(kind, params):
    op, arrays = on_a_grid(kind, params, [*HARD, np.nan, np.inf, -np.inf])
    own, varied = function_of(op), floats(arrays)[kind == "polygamma" :]
    taken = in_domain(op, arrays) & np.all([abs(x) < 3 for x in arrays], 0)
    taken[::2] = False

    def f(taken, *arrays):
        return jnp.sum(jnp.where(taken, own(*arrays), 2 * sum(arrays[k] for k in varied)))

    got = wb.grad(f, tuple(k + 1 for k in varied), config=config())(taken, *arrays)
    for k, partials in zip(varied, got, strict=True):
        want = np.where(taken, jax.jit(lambda *xs, k=k: tangent(own, xs, k))(*arrays), 2)
        np.testing.assert_allclose(partials, want, rtol=1e-6, atol=1e-12)


#: A product that is kept is only taken for singular, as a primitive with no entry is.
SINGULAR = [x for x in SAMPLES if TABLE[x].domain is not everywhere and x != "dot_general"]


@pytest.mark.parametrize("kind", SINGULAR)
def test_an_untaken_operation_on_arrays_adds_nothing(kind):
    own, first, *rest = SAMPLES[kind]

    def f(x, taken):
        return jnp.where(taken, jnp.sum(own(x, *rest)), jnp.sum(x))

    assert is_singular(sample(kind)[0])
    assert not np.isfinite(jax.grad(f)(0 * first, False)).all()
    np.testing.assert_array_equal(wb.grad(f, config=config())(0 * first, False), 1)
    assert_close(wb.grad(f, config=config())(first, True), jax.grad(f)(first, True))


@pytest.mark.parametrize("kind", WHOLE)
def test_an_operation_on_arrays_has_jaxs_value_and_derivative(kind):
    op, arrays = sample(kind)
    entry, f = TABLE[kind], function_of(op)
    assert np.all(entry.domain(*arrays, **op.params)) or entry.domain is not everywhere
    assert entry.units(op) > 0
    assert op.results[0].type == Type(f(*arrays).shape, f(*arrays).dtype)
    if entry.fold:
        assert_close(entry.fold(*arrays, **op.params), f(*arrays))
    if entry.moves:
        assert np.isin(f(*arrays), np.concatenate([x.ravel() for x in arrays])).all()
    for k in floats(arrays) if entry.infer and op.result.type.is_float else ():
        seed = noise(k, *arrays[k].shape)
        assert_close(tangent(function_of(op, True), arrays, k, seed), tangent(f, arrays, k, seed))


def test_the_facts_of_draws_and_callbacks_are_found_inside_a_call():
    @jax.checkpoint
    def drawing(x):
        return x * jax.random.uniform(jax.random.split(jax.random.key(0))[0])

    @jax.checkpoint
    def calling(x):
        return jax.pure_callback(np.sin, x, x) + lax.rng_uniform(0.0, 1.0, ())

    first, second = (
        capture("f", jax.make_jaxpr(f)(1.0), ["x"], [True]).body.ops[-1] for f in (drawing, calling)
    )
    assert {"random_seed", "random_split", "random_bits"} <= first.inside & TABLE.keys()
    assert [(draws(op), calls_host(op)) for op in (first, second)] == [(False, False), (True, True)]


@pytest.mark.filterwarnings("ignore::workbench.CoarseningWarning")
@pytest.mark.parametrize(
    "own",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: lax.nextafter(x, 9.0),
        lambda x: lax.rng_uniform(x, x + 1, ()),
    ],
    ids=["callback", "nextafter", "rng_uniform"],
)
def test_a_derivative_that_some_releases_refuse_is_refused_or_given_as_by_jax(own):
    def outcome(grad):
        try:
            return float(grad(lambda x: x * own(2 * x))(jnp.asarray(0.3)))
        except (ValueError, NotImplementedError) as error:
            return type(error), str(error)

    assert outcome(wb.grad) == outcome(jax.grad)


def any_operation(kind):
    if not TABLE[kind].elementwise:
        return sample(kind)
    return on_a_grid(kind, PARAMS.get(kind, [{}])[0], [0.3, 2.0])


@pytest.mark.parametrize("kind", [k for k, entry in TABLE.items() if entry.linear or entry.scales])
def test_it_is_linear_where_it_says(kind):
    op, arrays = any_operation(kind)
    f, groups = function_of(op), [(k,) for k in positions(TABLE[kind].scales, len(arrays))]
    for group in filter(None, [linear_operands(op), *groups]):
        others = [noise(k, *x.shape) if k in group else x for k, x in enumerate(arrays)]
        mixed = [2 * x + others[k] if k in group else x for k, x in enumerate(arrays)]
        assert_close(f(*mixed), 2 * f(*arrays) + f(*others))


HOMOGENEOUS = ["add", "sub", "neg", "mul", "div", "pow", "integer_pow", "sqrt", "rsqrt"]


@pytest.mark.parametrize("kind", HOMOGENEOUS)
def test_its_signs_and_degrees_are_those_of_its_code(kind):
    params = PARAMS.get(kind, [{}])[0]
    op, arrays = on_a_grid(kind, params, [0.3, 2.0])
    if kind == "pow":
        op.args[1], arrays[1] = constant(np.full(4, 1.5)), np.full(4, 1.5)
    entry, scales = TABLE[kind], (2.0, 3.0)
    assert entry.signs or entry.degrees(op)
    if entry.signs:
        assert_close(entry.fold(*arrays), sum(map(np.multiply, entry.signs, arrays)))
    if degrees := entry.degrees(op):
        scaled = [x * k if n else x for x, k, n in zip(arrays, scales, degrees, strict=False)]
        factor = np.prod(np.power(scales[: len(degrees)], degrees))
        assert_close(entry.fold(*scaled, **params), factor * entry.fold(*arrays, **params))


@pytest.mark.parametrize("kind", [kind for kind in WHOLE if TABLE[kind].axis])
def test_slices_along_an_axis_that_it_follows_stay_apart(kind):
    op, arrays = sample(kind)
    f, followed = function_of(op), 0
    for k, x in enumerate(arrays):
        for axis in range(x.ndim):
            if x.dtype.kind == "i" or x.shape[axis] == 1:
                continue
            if (out := following_axis(op, k, axis)) is not None:
                changed = x.copy()
                np.moveaxis(changed, axis, 0)[1] = np.moveaxis(x, axis, 0)[0]
                results = f(*arrays), f(*arrays[:k], changed, *arrays[k + 1 :])
                np.testing.assert_array_equal(*(np.delete(y, 1, out) for y in results))
                followed += 1
    assert followed


@pytest.mark.parametrize("kind", [kind for kind, entry in TABLE.items() if entry.batch])
@pytest.mark.sweep
def test_its_batching_is_vmaps(kind):
    op, arrays = any_operation(kind)
    count = len(arrays)
    for axes in {(0,) * count, (0, *[None] * (count - 1)), (*[None] * (count - 1), 0)}:
        given = [
            x if axis is None else np.stack([x, x[::-1]])
            for x, axis in zip(arrays, axes, strict=True)
        ]
        b, params = Builder(), [Value(Type(x.shape, x.dtype)) for x in given]
        stacked, plain = (
            {old: new for old, new, own in zip(op.args, params, axes, strict=True) if own == axis}
            for axis in (0, None)
        )
        result = Batcher(b, [op], 2, stacked, plain).rows(op.result)
        (got,) = as_function(b.ops, params, [result])(*given)
        np.testing.assert_allclose(got, jax.vmap(function_of(op), axes)(*given), rtol=1e-12)


def test_a_primitive_with_no_entry_stays_opaque_and_is_jaxs_to_differentiate():
    def f(x):
        return jnp.sum(jnp.linalg.eigvalsh(x) ** 3)

    body = capture("f", jax.make_jaxpr(f)(SQUARE), ["x"], [True]).body
    (op,) = (x for x in body.ops if isinstance(x, Opaque))
    assert op.primitive not in TABLE and is_singular(op)
    assert_close(wb.grad(f, config=config())(SQUARE), jax.grad(f)(SQUARE))
