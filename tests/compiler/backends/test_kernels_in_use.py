"""Kernels under JAX's transformations and settings, as users get them."""

import json
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import psutil
import pytest
from jax import lax
from jax.experimental import checkify
from kernels import USUAL, as_kernel, assert_same, batch, call_of, region_of, reservoirs
from support import assert_close, check, closed, config, fold, noise, temp_bytes

import workbench as wb
from workbench import devices
from workbench.compiler.backends.cpu import loading
from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.cuda import driver
from workbench.compiler.backends.kernel.schedule import Chunking, Schedule
from workbench.compiler.rewrite.records import IS_KERNEL


def lowered(fn, *args):
    return jax.jit(fn).lower(*args).as_text()


def is_all_in_kernels(fn, *args):
    return "workbench_kernel" in (text := lowered(fn, *args)) and "stablehlo.while" not in text


def chosen(trace, name):
    return [x["choice"] for x in trace["decisions"] if x["name"] == name]


def script(code, **settings):
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    head = f"import jax, numpy as np, workbench as wb\nfrom {__name__} import *\n"
    env = os.environ | {"PYTHONPATH": paths, "JAX_ENABLE_X64": "1"} | settings
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("members", [1, 3, 16, 37])
@pytest.mark.sweep
def test_a_batch_of_any_size_is_one_kernel(members, rtol):
    args = batch(members)
    trace = check(reservoirs, *args, argnums=(0, 1), rtol=rtol)
    assert IS_KERNEL in trace["loops"][0]["steps"]
    assert lowered(wb.grad(reservoirs, (0, 1)), *args).count("custom_call") == 1


@pytest.mark.parametrize(
    "decisions",
    [
        {"kernel_lanes": "rows", "kernel_chunk": 2},
        {"kernel_lanes": "whole", "kernel_unroll": 1},
        {"kernel_vectors": 2, "kernel_threads": False},
        {"kernel_chunk": 32},
    ],
    ids=str,
)
def test_each_decision_changes_the_code_and_not_the_result(decisions):
    check(reservoirs, *(args := batch(100, 3000)), argnums=(0, 1), **decisions)
    ours, usual = (wb.grad(reservoirs, (0, 1), config=x) for x in (config(**decisions), config()))
    assert lowered(ours, *args) != lowered(usual, *args)


def test_tangents_may_be_in_the_lanes_or_not():
    def f(p, xs):
        return lax.scan(lambda y, x: (p[0] * jnp.sin(p[1] * y + x) + p[2], None), p[3], xs)[0]

    args, ways = (noise(0, 4), noise(1, 99)), [{"tangents_in_lanes": x} for x in (False, True)]
    for way in ways:
        check(f, *args, mode="tangents", **way)
    assert len({lowered(wb.grad(f, config=config(mode="tangents", **x)), *args) for x in ways}) == 2


def test_the_decision_hands_a_loop_back_to_xla():
    trace = check(reservoirs, *batch(), kernel=False)
    assert "switched off" in trace["loops"][0]["declined"]["kernel"]
    assert "workbench_kernel" not in lowered(
        wb.grad(reservoirs, config=config(kernel=False)), *batch()
    )


@pytest.mark.parametrize("is_map", [False, True], ids=["a recurrence", "a map"])
def test_a_solve_can_be_left_to_the_library(is_map):
    def f(p, rows):
        def step(x, row):
            new = jnp.linalg.solve(p + jnp.diag(4 + row**2), row if is_map else jnp.sin(x) + row)
            return x + new

        return jnp.sum(fold(step, jnp.ones(3), rows) ** 2)

    args = noise(0, 3, 3) / 3, noise(1, 200, 3)
    assert is_all_in_kernels(wb.grad(f), *args) and "lapack" not in lowered(wb.grad(f), *args)
    check(f, *args, write_out_algebra=False)
    assert "lapack" in lowered(wb.grad(f, config=config(write_out_algebra=False)), *args)


def test_a_gradient_with_no_loop_left_is_one_kernel(monkeypatch, rtol):
    def f(p, rows):
        return fold(lambda total, x: total + jnp.logaddexp(0, x @ p) * jnp.cos(x[0]), 0.0, rows)

    monkeypatch.setattr(devices, "cores", lambda: 3)
    trace = check(f, *(args := (noise(0, 3), 1 + noise(1, 70_001, 3) / 9)), rtol=20 * rtol)
    assert closed(trace) and IS_KERNEL in trace["loops"][0]["steps"]
    assert lowered(wb.grad(f), *args).count("custom_call") == 1
    assert "custom_call" not in lowered(wb.grad(f, config=config(kernel=False)), *args)


@pytest.mark.parametrize("size", [32 * 4096, 300_007])
def test_threads_share_long_reductions(size, monkeypatch):
    def f(x, k):
        y = jnp.exp(jnp.sin(x))
        return y.sum(), y.max(), jnp.prod(1 + y / size), (y > 2.7).any(), (k * (y > 1)).sum(), y

    monkeypatch.setattr(devices, "cores", lambda: 3)
    args = noise(0, size), np.arange(size)
    assert "@team_fork(ptr %team" in call_of(region_of(f, *args)[0]).kernel.source
    assert_same(as_kernel(f, *args), jax.jit(f)(*args))


def test_a_chunks_tape_is_all_that_is_held():
    args = batch(4000, 500)
    assert temp_bytes(wb.grad(reservoirs), *args) < temp_bytes(jax.grad(reservoirs), *args) / 10


def test_a_loss_that_is_not_linear_in_the_batch_holds_no_tape_of_it_either():
    def f(*args):
        return jnp.log(reservoirs(*args))

    check(f, *(args := batch(4000, 500)))
    assert temp_bytes(wb.grad(f), *args) < temp_bytes(jax.grad(f), *args) / 10


def test_each_member_stops_at_its_own_iteration():
    def root(a):
        def step(state):
            return state[0] - (state[0] ** 3 - a) / (3 * state[0] ** 2), state[1] + 1

        return lax.while_loop(lambda state: jnp.abs(state[0] ** 3 - a) > 1e-9 * a, step, (1.0, 0))

    a, cuts = jnp.geomspace(1, 1e9, 37), []
    region, _ = region_of(jax.vmap(root), a)
    call = call_of(region, cut=lambda _, found: cuts.append(found.size) or Chunking(8, 8, True))
    roots, counts = jax.jit(call)(a)
    assert cuts == [37]
    np.testing.assert_allclose(roots, np.cbrt(a), rtol=1e-9)
    np.testing.assert_array_equal(counts, jax.vmap(root)(a)[1])
    gradient = wb.grad(lambda a: jax.vmap(root)(a)[0].sum(), config=config())
    np.testing.assert_allclose(gradient(a)[1:], np.cbrt(a[1:]) / (3 * a[1:]), rtol=1e-6)
    assert is_all_in_kernels(gradient, a)


def test_a_batch_that_is_indexed_by_hand_is_found():
    def f(rates, choices):
        members = jnp.arange(len(rates))

        def step(values, choice):
            error = 1 - values[members, choice]
            return values.at[members, choice].add(rates * jnp.tanh(error)), error

        return jnp.sum(lax.scan(step, jnp.zeros((len(rates), 4)), choices)[1] ** 2)

    choices = np.random.default_rng(0).integers(-5, 5, (60, 45))
    trace = check(f, noise(0, 45) / 9, choices.clip(-4, 3))
    assert chosen(trace, "kernel_lanes") == ["batch"]


def test_a_test_of_the_whole_batch_before_a_loop_leaves_what_follows_in_the_batch():
    def f(x, pushes):
        is_wanted = jnp.any(pushes > 0)
        return jnp.sum(jnp.where(is_wanted, fold(lambda x, u: jnp.sin(x + u), x, pushes), 0))

    batches = []
    region, _ = region_of(f, noise(0, 50), noise(1, 30, 50))
    call_of(region, cut=lambda _, found: batches.append(found))
    assert [op.kind for op in batches[0].ops][-2:] == ["select", "sum"]


def test_members_that_meet_are_not_a_batch():
    def f(x, pushes):
        return jnp.sum(fold(lambda x, u: jnp.sin(x + u - jnp.mean(x**2)), x, pushes))

    assert chosen(check(f, noise(0, 50), noise(1, 30, 50)), "kernel_lanes") == []


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.grad(f), (None, 0, None)),
        lambda f: lambda *args: jax.jvp(f, args, args),
        lambda f: jax.hessian(f, 1),
        lambda f: (
            lambda p, *rest: fold(lambda p, _: p - 0.01 * jax.grad(f)(p, *rest), p, np.ones(3))
        ),
    ],
    ids=["vmap", "jvp", "hessian", "in a loop"],
)
def test_under_transformations(transform, request):
    p, shared, inflow = batch(11)
    args = p, jnp.stack([shared, shared / 2]) if "vmap" in request.node.name else shared, inflow
    ours = transform(wb.coarsen(reservoirs, config=config()))
    assert_close(jax.jit(ours)(*args), jax.jit(transform(reservoirs))(*args))
    assert "workbench_kernel" in lowered(ours, *args)


def test_with_bound_data():
    p, shared, inflow = batch(11, 600)
    gradient = jax.grad(wb.bind(reservoirs, inflow=inflow))
    assert_close(jax.jit(gradient)(p, shared), jax.grad(reservoirs)(p, shared, inflow))
    assert is_all_in_kernels(gradient, p, shared)


def test_many_callers_and_any_number_of_cores_give_the_same_bits(monkeypatch):
    args, results = batch(333, 400), []
    for cores in (1, 7):
        monkeypatch.setattr(devices, "cores", lambda cores=cores: cores)
        gradient = jax.jit(wb.value_and_grad(reservoirs, (0, 1), config=config()))
        gradient = gradient.lower(*args).compile()
        with ThreadPoolExecutor(6) as pool:
            results += pool.map(lambda _, f=gradient: jax.device_get(f(*args)), range(30))
    for result in results:
        jax.tree.map(np.testing.assert_array_equal, result, results[0])


def test_a_stencils_rows_are_shared_among_threads(monkeypatch):
    def f(u):
        def step(u, _):
            return u + 0.1 * u * (jnp.roll(u, 1, 0) + jnp.pad(u[1:, 1:], (0, 1)) - 2 * u)

        return jnp.sum(fold(step, u, np.ones(8)) ** 2)

    monkeypatch.setattr(devices, "cores", lambda: 5)
    u = np.abs(noise(0, 301, 290)) / 3
    check(f, u)
    one, shared = (wb.grad(f, config=config(kernel_threads=x)) for x in (False, True))
    assert lowered(one, u) != lowered(shared, u)
    np.testing.assert_array_equal(one(u), shared(u))


def test_explain_names_the_line_that_keeps_a_loop_from_being_a_kernel():
    def f(x):
        def step(x, _):
            return jnp.sin(jnp.linalg.eigvalsh(jnp.diag(x) + 1)), None

        return jnp.sum(lax.scan(step, x, length=20)[0])

    line = f.__code__.co_firstlineno + 2
    assert f"no kernel: line {line} calls eigh" in str(wb.explain(f, noise(0, 16)))


def test_a_kernel_that_cannot_be_built_is_left_to_xla_with_a_warning(monkeypatch):
    def refuse(self, source):
        raise RuntimeError("no executable memory")

    monkeypatch.setattr(Machine, "object_code", refuse)
    args = batch(29, 31)
    with pytest.warns(wb.CoarseningWarning, match="runs its loops in XLA.*no executable memory"):
        assert_close(wb.grad(reservoirs)(*args), jax.grad(reservoirs)(*args))


def test_other_shapes_are_refused_before_the_call():
    call = call_of(region_of(jnp.sin, np.ones(9))[0])
    with pytest.raises(TypeError, match=r"takes f64\[9\], and is given f64\[8\]"):
        call(jnp.ones(8))


def test_xla_takes_over_for_export_and_for_nans():
    args, gradient = batch(), wb.grad(reservoirs, config=config())
    exported = jax.export.export(jax.jit(gradient))(*args)
    assert "workbench_kernel" not in exported.mlir_module()
    assert_close(exported.call(*args), want := jax.grad(reservoirs)(*args))
    assert_close(checkify.checkify(gradient)(*args)[1], want)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        gradient(args[0].at[3].set(np.nan), *args[1:])


def test_sharded_operands_are_left_to_xla_and_a_shard_of_its_own_is_not():
    script(
        """
        args, gradient = batch(16), wb.grad(reservoirs, config=config())
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
        spread = jax.device_put(args[0], jax.NamedSharding(mesh, jax.P("x"))), *args[1:]
        assert "workbench_kernel" not in lowered(gradient, *spread)
        assert_close(gradient(*spread), want := jax.grad(reservoirs)(*args))
        twice = jax.tree.map(lambda x: jnp.stack([x, x]), args)
        assert "workbench_kernel" in jax.pmap(gradient).lower(*twice).as_text()
        assert_close(jax.pmap(gradient)(*twice)[1], want)
        """,
        JAX_NUM_CPU_DEVICES="2",
    )


def test_an_executable_from_the_persistent_cache_finds_its_kernel(tmp_path):
    code = """
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name))
        args = batch()
        del hits[:]
        value, gradient = wb.value_and_grad(reservoirs)(*args)
        print(any(name.endswith("cache_hits") for name in hits), float(value), gradient.tolist())
        """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (script(code, **settings).split(" ", 1) for _ in range(2))
    assert (second[0], second[1]) == ("True", first[1])


def test_a_kernel_keeps_little_of_the_process():
    def load(count):
        for k in range(count):
            call_of(
                region_of(lambda x, k=k: jnp.exp(x) * (count + k), np.ones(40))[0]
            ).kernel.load()
        process = psutil.Process()
        return np.array([process.memory_info().rss, len(process.memory_maps(grouped=False))])

    before = load(20)
    memory, maps = (load(100) - before) / 100
    assert memory < 300_000 and maps < 5


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (Machine("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fmla\s+v\d+\.2d"),
        (Machine("arm64-apple-darwin", "apple-m1", ""), r"fmla\.2d"),
        (Machine("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"), r"vfmadd\d+pd\s.*%ymm"),
        (
            Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512dq"),
            r"vfmadd\d+pd\s.*%zmm",
        ),
    ],
    ids=lambda x: getattr(x, "cpu", ""),
)
def test_it_compiles_for_other_processors(machine, instruction):
    width = machine.vector_bytes // 8
    region, _ = region_of(jax.grad(reservoirs), *batch())
    schedule = Schedule(width, machine.registers, USUAL.unrolled, True)
    call = call_of(region, schedule, lambda *_: Chunking(2 * width, 2 * width, True), machine)
    kernel = Kernel.of(*call._plan, machine, 4)
    assert re.search(instruction, machine.assembly(kernel.source))
    assert machine.object_code(loading.runtime())


def test_the_offsets_into_xlas_structures_are_those_of_its_header(tmp_path):
    include = Path(jaxlib.__file__).parent / "include"
    text = loading.runtime() + driver.handler_template()
    fields = re.findall(r"i64 (\d+)  ; (XLA_FFI_\w+)\.(\w+)", text)
    # The base of an extension was renamed, and kept its layout.
    header = (include / "xla/ffi/api/c_api.h").read_text()
    fields = [x for x in fields if x[1] in header and x[2] in header]
    assert len(fields) >= 19
    claims = (f'_Static_assert(offsetof({a}, {b}) == {n}, "{a}.{b}");' for n, a, b in fields)
    (source := tmp_path / "offsets.c").write_text(
        "\n".join(["#include <stdbool.h>", '#include "xla/ffi/api/c_api.h"', *claims])
    )
    try:
        subprocess.run(["cc", "-fsyntax-only", f"-I{include}", source], check=True)
    except FileNotFoundError:
        pytest.skip("it needs a C compiler")


def test_a_stored_config_opens_without_the_decisions_that_are_gone():
    decisions = {"one_kernel@loop-1": False, "close": False, "use_pass@halos": False}
    text = json.dumps({"version": 2, "decisions": decisions})
    with pytest.warns(wb.ConfigWarning, match="no longer apply: one_kernel@loop-1, use_pass@halos"):
        assert wb.Config.from_json(text) == wb.Config(decisions={"close": False})
