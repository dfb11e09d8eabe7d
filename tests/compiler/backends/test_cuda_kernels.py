"""CUDA kernels, as far as they can be checked with no card. `cuda.py` says how they are run."""

import ctypes
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import cuda
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from array_programs import program
from jax import lax
from kernels import assert_same, region_of, reservoirs
from support import assert_close, check, config, forward_value_and_grad, noise, reasons, seeds

import workbench as wb
from workbench import devices
from workbench.api.subject import Subject
from workbench.compiler.backends.cuda import driver, toolkit
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.kernel import library
from workbench.compiler.cost import target
from workbench.gallery import EXAMPLES
from workbench.tuning.sites import sites_of

pytestmark = cuda.needs_toolkit


@pytest.fixture
def card():
    """At the end, `ptxas` must assemble for an H100 every kernel that the test has built."""
    with cuda.stand_in() as stand_in:
        yield stand_in
    assert all(0 < kernel.resources().registers < 256 for kernel in stand_in.built)


def batch(members=300, length=40):
    """By default it fills several blocks, and the last in part."""
    return kernels.batch(members, length)


def gradient(**decisions):
    return wb.value_and_grad(reservoirs, (0, 1), config=config(kernel=True, **decisions))


@pytest.mark.parametrize("mode", ["tape", "blocks"])
def test_a_batch_of_loops_and_its_derivative_are_one_launch(card, rtol, mode):
    args = batch()
    assert "while" not in jax.jit(gradient(mode=mode)).lower(*args).as_text()
    check(reservoirs, *args, argnums=(0, 1), rtol=rtol, kernel=True, mode=mode)
    assert [x.kernel.grid.threads for x in card.launches] == [300]


def test_they_are_not_a_default_and_the_trace_says_so(card):
    trace = check(reservoirs, *batch(), argnums=(0, 1))
    assert not card.built and "left to the config and the tuner" in str(trace["loops"])
    assert {"name": "kernel", "choice": False}.items() <= next(
        x for x in trace["decisions"] if x["name"] == "kernel"
    ).items()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", seeds(0, 12))
def test_random_loops_agree_with_xla_in_each_thread(card, seed):
    f, args = program(seed)
    assert_same(wb.coarsen(f, config=config(kernel=True))(*args), jax.jit(f)(*args), 1e-9)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["dosing", "option", "kalman", "regimes", "mastery", "bgd", "arm"])
def test_the_gallery_agrees_with_xla(card, name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    check(f, *args, kernel=True)
    assert card.launches


def test_each_member_of_a_solve_takes_its_own_steps(card):
    diffrax = pytest.importorskip("diffrax")

    def solve(p):
        term = diffrax.ODETerm(lambda t, y, p: y * jnp.stack([p[0] - y[1], y[0] - p[1]]))
        control = diffrax.PIDController(rtol=1e-6, atol=1e-6)
        found = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 4.0, 0.1, jnp.ones(2), p, stepsize_controller=control
        )
        return jnp.sum(found.ys**2)

    check(lambda p: jnp.sum(jax.vmap(solve)(p)), 3 * batch(45)[0], kernel=True, rtol=1e-7)
    assert [x.kernel.grid.threads for x in card.launches] == [45]


def test_keys_complex_numbers_and_a_loss_that_is_not_linear_in_its_members(card):
    def paths(p, key, turn):
        def one(key):
            def step(state, _):
                z, key = state
                key, own = jax.random.split(key)
                return (z * turn / (1 + p[0] * abs(z)) + p[1] * jax.random.normal(own), key), None

            return lax.scan(step, (turn, key), length=30)[0][0]

        ends = jax.vmap(one)(jax.random.split(key, 50))
        return jnp.sum(abs(ends - ends.mean()) ** 3)

    check(paths, jnp.array([0.3, 0.2]), jax.random.key(1), 0.6 + 0.7j, kernel=True, mode="tape")
    assert max(x.kernel.grid.threads for x in card.launches) == 50


def test_a_loop_with_no_batch_has_one_thread_unless_it_is_too_much_for_one(card):
    def ring(k, u):
        return jnp.sum(lax.fori_loop(0, 50, lambda _, u: jnp.sin(k * jnp.roll(u, 1)) + u / 2, u))

    check(ring, 0.7, noise(0, 6), kernel=True, mode="tape")
    assert {x.kernel.grid.threads for x in card.launches} == {1}
    card.reset()
    trace = check(ring, 0.7, noise(0, 30_000), kernel=True, mode="tape")
    assert not card.built and "it has no large batch" in str([reasons(trace), trace["loops"]])


def test_neither_the_block_nor_the_order_of_the_threads_changes_a_bit(card):
    found = [gradient(kernel_block=n)(*batch()) for n in (32, 32, 128, 1024)]
    assert [x.block for x in card.launches] == [(n, 1, 1) for n in (32, 32, 128, 320)]
    assert [x.grid for x in card.launches] == [(n, 1, 1) for n in (10, 10, 3, 1)]
    assert all(f".maxntid {x.block[0]}" in x.kernel.ptx for x in card.launches)
    assert not any(re.search(r"\b(atom|red)\.", x.kernel.ptx) for x in card.launches)
    for own in found[1:]:
        jax.tree.map(np.testing.assert_array_equal, own, found[0])


def test_a_thread_takes_several_members_if_their_tapes_would_not_fit(card):
    args, limit = batch(1001), 2**18
    settings = wb.Config(
        strict=True, memory_limit=limit, decisions={"kernel": True, "mode": "tape"}
    )
    check(reservoirs, *args, argnums=(0, 1), settings=settings)
    (kernel,) = card.built
    assert 32 < kernel.grid.threads < 500 and kernel.scratch_bytes < 1.25 * limit


def test_the_checkpoint_interval_sets_what_a_thread_holds(card):
    def until_full(p):
        def one(p):
            def step(state):
                return state[0] + 1, state[1] + 0.01 * p[0] + 0.001 * jnp.sin(p[1] * state[1])

            return lax.while_loop(lambda x: (x[0] < 500) & (x[1] < 1), step, (0, 0.0))[1]

        return jnp.sum(jax.vmap(one)(p))

    for interval in (32, 256):
        own = {"kernel": True, "checkpoint_interval": interval}
        check(reservoirs, *batch(64, 512), mode="blocks", **own)
        check(until_full, batch(64)[0], reference=forward_value_and_grad, mode="checkpoints", **own)
    held = [x.scratch_bytes for x in card.built]
    assert held[0] < held[2] and held[1] < held[3]


def written_by(kernel, thread):
    """The bytes of scratch memory, and of each result, that one thread stores to."""
    found = []
    for fill in (0x11, 0xEE):
        given = [np.full(x.shape, 0.5).astype(x.dtype) for x in kernel.operands]
        given += [np.ascontiguousarray(x.const) for x in kernel.constants]
        sizes = [*(x.nbytes for x in kernel.results), kernel.scratch_bytes]
        outputs = [np.full(n, fill, np.uint8) for n in sizes]
        assert not cuda.run_threads(kernel, [x.ctypes.data for x in (*given, *outputs)], [thread])
        found.append(np.concatenate(outputs) != fill)
    return np.flatnonzero(found[0] | found[1]), sum(sizes[:-1])


def test_neighbouring_threads_touch_neighbouring_words_and_no_two_the_same(card, rtol):
    def switching(p, rows):
        """Its tape has floats, flags and short integers."""

        def step(x, row):
            count = (3 * x).astype(np.int16)
            return jnp.where(x > row, jnp.sin(p * x), x * row + 0.1 * count * p), None

        return jnp.sum(lax.scan(step, p, rows)[0])

    args = batch(70)[0][:, 0], batch(70)[2].T
    check(switching, *args, rtol=rtol, kernel=True, mode="tape", store="all")
    (kernel,), word = card.built, args[0].dtype.itemsize
    places = [written_by(kernel, k) for k in range(96)]
    everything = np.concatenate([own for own, _ in places])
    assert len(np.unique(everything)) == len(everything)
    assert not any(len(own) for own, _ in places[70:])
    tapes = [own[own >= first] for own, first in places[:32]]
    assert len(tapes[0]) >= 40 * word
    for k, tape in enumerate(tapes):
        np.testing.assert_array_equal(tape, tapes[0] + k * word)


def test_the_stand_in_faults_where_a_card_would(card):
    jax.jit(gradient(mode="tape")).lower(*batch())
    (kernel,), memory = card.built, np.ones(2**20)
    buffers = [memory.ctypes.data] * (len(kernel.orders) + 1)
    assert not cuda.run_threads(kernel, buffers, [299])
    assert cuda.run_threads(kernel, [x + 4 for x in buffers], [299])
    apart = [*buffers[:-1], memory.ctypes.data + 2**21]
    assert cuda.run_threads(replace(kernel, scratch_bytes=64), apart, [299])


def test_a_batchs_own_axis_is_innermost_in_its_operands(card):
    text = jax.jit(gradient(mode="tape")).lower(*batch()).as_text()
    (kernel,) = card.built
    axes = [(x.shape, order) for x, order in zip(kernel.operands, kernel.orders, strict=False)]
    assert [shape[order[-1]] for shape, order in axes if 300 in shape] == [300, 300]
    assert "operand_layouts" in text and "ld.global.nc" in kernel.ptx


def test_every_function_is_libdevices_and_is_assembled(card, rtol):
    def functions(x, y):
        unary = [getattr(lax, name) for name in library.NAMES if name not in ("atan2", "log2")]
        unary += [lax.logistic, lax.cbrt, lax.erf_inv, lax.digamma, lax.round, lax.rsqrt]
        binary = lax.atan2, lax.pow, lax.rem, lax.max, lax.nextafter, jnp.logaddexp
        return [*(f(x) for f in unary), *(f(x, y) for f in binary), jax.grad(lax.pow, (0, 1))(x, y)]

    every = jax.vmap(functions)
    x = jnp.array([0.3, 0.9, 1.7, -0.4, 0.0, -2.5, 30.0, np.inf, np.nan])
    region, _ = region_of(every, x, x[::-1])
    got = jax.jit(cuda.in_one_thread(region))(x, x[::-1])
    want = jax.jit(every)(x, x[::-1])
    for ours, theirs in zip(got, jax.tree.leaves(want), strict=True):
        is_pole = np.isinf(theirs) & np.isnan(ours) & (x == 0)
        np.testing.assert_allclose(ours[~is_pole], theirs[~is_pole], 10 * rtol, 10 * rtol)
    assert "__nv_exp" in card.built[0].source and ".extern" not in card.built[0].ptx


def test_the_trace_has_the_launch_its_registers_and_its_ptx_by_line(card):
    settings = config(kernel=True, kernel_block=64)
    trace = wb.explain(reservoirs, *batch(), config=settings).full_trace
    (kernel,) = trace["kernels"]
    launch, assembly = kernel["launch"], kernel["assembly"]
    assert (kernel["processor"], launch["threads"], launch["block"]) == ("NVIDIA H100", 300, 64)
    assert 16 < launch["registers"] < 256 and launch["spill_stores"] == launch["spill_loads"] == 0
    lines = zip(assembly["text"].splitlines(), assembly["sources"], strict=True)
    assert len({source for text, source in lines if "fma.rn.f64" in text} - {None}) > 1


def test_spills_are_reported(card):
    def wide(k, x):
        step = partial(jax.tree.map, lambda a, b: jnp.sin(k * a) * b)
        ends = lax.fori_loop(0, 20, lambda _, xs: step(xs, xs[1:] + xs[:1]), list(x))
        return jnp.sum(sum(ends))

    settings = config(kernel=True, kernel_block=1024)
    jax.jit(wb.coarsen(wide, config=settings)).lower(0.5, jnp.ones((40, 2048)))
    found = card.built[0].resources()
    assert found.registers <= 64 and found.spill_stores > 0 and found.spill_loads > 0


def test_the_handler_launches_on_xlas_stream_with_its_buffers(card):
    args = batch(211)
    function = gradient(kernel_block=64)
    _, (of_members, _) = jax.block_until_ready(function(*args))
    jax.block_until_ready(function(*args))
    loading = """cuInit cuLibraryLoadData cuLibraryGetKernel cuDeviceGet cuDevicePrimaryCtxRetain
        cuCtxPushCurrent_v2 cuKernelGetFunction cuCtxPopCurrent_v2 cuDevicePrimaryCtxRelease_v2"""
    assert card.calls == [*loading.split(), "cuLaunchKernel", "cuLaunchKernel"]
    kernel, *configuration, buffers = card.launches[0]
    assert configuration == [(4, 1, 1), (64, 1, 1), 0, cuda.STREAM, None]
    assert len(set(buffers)) == len(buffers) == kernel.ptx.count(".param .u64")
    assert_close(of_members, jax.grad(reservoirs)(*args))


@pytest.mark.parametrize(
    ("status", "name"), [(2, "CUDA_ERROR_OUT_OF_MEMORY"), (9, "unknown error")]
)
def test_a_launch_that_fails_raises_the_drivers_error(card, status, name):
    card.failures["cuLaunchKernel"] = status
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"cannot launch its kernel: {name}"):
        jax.block_until_ready(gradient()(*batch()))


@pytest.mark.parametrize("function", ["cuLibraryLoadData", "cuKernelGetFunction"])
def test_code_that_the_driver_refuses_is_left_to_xla(card, function):
    card.failures[function], args = 218, batch(212)
    ours = wb.grad(reservoirs, config=wb.Config(decisions={"kernel": True}))
    with pytest.warns(wb.CoarseningWarning, match=f"{function} gave CUDA_ERROR_INVALID_PTX"):
        assert_close(ours(*args), jax.grad(reservoirs)(*args))
    assert not card.launches
    assert card.calls.count("cuCtxPushCurrent_v2") == card.calls.count("cuCtxPopCurrent_v2")


def test_with_no_driver_it_compiles_and_says_why_it_cannot_run(card, monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: None)
    compiled = jax.jit(gradient()).lower(*batch(213)).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="the CUDA driver is missing"):
        jax.block_until_ready(compiled(*batch(213)))


def test_the_drivers_functions_are_called_as_cuda_h_declares_them():
    header = next(toolkit.ptxas().parents[1].glob("include/cuda.h"), None)
    if header is None:
        pytest.skip("it needs nvidia-cuda-runtime")
    text = header.read_text("utf-8")
    for name in (x for x in vars(cuda.DRIVER) if x.startswith("cu")):
        plain = name.removesuffix("_v2")
        assert bool(re.search(rf"#define {plain} +{plain}_v2\b", text)) == (plain != name)
        params = re.search(rf"^CUresult CUDAAPI {plain}\((.*?)\);", text, re.M | re.S)[1].split(",")
        sizes = [
            4 if re.match(r"\s*(unsigned int|int|CUresult|CUdevice) \w", x) else 8 for x in params
        ]
        assert sizes == [ctypes.sizeof(x) for x in getattr(cuda.DRIVER, name).argtypes], name


def test_a_card_that_kernels_cannot_serve_says_why(card, monkeypatch):
    for own, why in (
        (Card("K80", 37), "7.0 or more"),
        (Card("A100", 80), "libdevice is not found"),
    ):
        monkeypatch.setattr(toolkit, "libdevice", lambda: None)
        with target.assuming(target.accelerator("gpu", own)):
            assert why in str(check(reservoirs, *batch(), kernel=True)["loops"])


def test_the_tuner_tries_them_first_and_searches_their_schedules_as_whole_programs(card):
    with mock.patch.object(devices, "backend", lambda: "tpu"):  # Its trials stay in this process.
        tuned = wb.tune(reservoirs, *batch(), budget_s=600, max_trials=1, store=None, log=None)
    first = tuned.trials.iloc[1]
    assert first.status == "ok" and re.fullmatch(r"kernel@\S+=True", first.codegen)
    assert [x.grid.threads for x in card.built[:1]] == [300]
    compilation = Subject(reservoirs, batch(), 0).compiled(config(kernel=True)).compilation
    found = sites_of(compilation.record, wb.Config())
    sites = {key.partition("@")[0]: site for key, site in found.items()}
    assert not sites["kernel_block"].is_apart and "kernel_lanes" not in sites
