"""What differs on a GPU, a TPU or Windows, as far as it can be tested without one."""

import json
import operator
import os
import re
import sqlite3
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import closed, config, noise, repeat

import workbench as wb
from workbench import devices
from workbench.compiler.backends.xla.events import Events
from workbench.compiler.cost import target
from workbench.compiler.frontend.python.doubles import apply_in_integers
from workbench.diagnostics import agreement
from workbench.formats.database import address_of
from workbench.gallery import EXAMPLES

WIDE_BITCAST = re.compile(r"bitcast_convert.*64>")


def lowered_for(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sweep
def test_the_gallery_lowers_for_a_tpu(name):
    with jax.enable_x64(False), target.assuming(target.accelerator("tpu")):
        f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
        text = lowered_for("tpu", wb.value_and_grad(f, config=wb.Config(strict=True)), *args)
    assert "func.func" in text and "xla_cpu" not in text and "lapack" not in text
    assert "workbench_kernel" not in text and not WIDE_BITCAST.search(text)


@pytest.mark.long
def test_xla_compiles_the_gallery_for_an_h100():
    """WORKBENCH_CUDA_PLUGIN may name a folder with jax-cuda13-pjrt and jax-cuda13-plugin."""
    folder = os.environ.get("WORKBENCH_CUDA_PLUGIN")
    if not folder and not find_spec("jax_cuda13_plugin"):
        pytest.skip("it needs JAX's plugin for CUDA")
    paths = os.pathsep.join(filter(None, [folder, *sys.path]))
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("h100.py")],
        env=os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""},
        stdout=subprocess.PIPE,
        check=True,
    )
    found = json.loads(run.stdout)
    assert list(found) == list(EXAMPLES)
    assert not any(own["default"]["ours"] for own in found.values())
    batches = {name: own["kernels"] for name, own in found.items() if "kernels" in own}
    assert len(batches) >= 4 and all(x["ours"] and not x["loops"] for x in batches.values())


def filtered(p, rows):
    def step(state, row):
        gain = jnp.linalg.solve(state + jnp.diag(p), state)
        marked = lax.platform_dependent(row, cuda=jnp.sinh, default=jnp.cosh)
        return state - state @ gain + jnp.outer(marked, marked), None

    return jnp.sum(lax.scan(step, jnp.eye(3), rows)[0])


@pytest.mark.parametrize("traced_for", [target.accelerator("gpu"), None])
def test_the_last_passes_run_for_the_platform_that_is_lowered_for(traced_for):
    args = jnp.ones(3), noise(0, 40, 3)
    assert "solver" in lowered_for("cuda", jax.grad(filtered), *args)
    with target.assuming(traced_for):
        text = lowered_for("cuda", wb.grad(filtered, config=config()), *args)
    assert "custom_call" not in text and "chlo.sinh" in text and "chlo.cosh" not in text


def test_a_gpu_is_known_by_the_name_that_jax_lowers_for():
    def gpu(version):
        client = SimpleNamespace(platform_version=version)
        own = {"platform": "gpu", "device_kind": "A card", "compute_capability": "8.6"}
        return type("Device", (), own | {"client": client, "local_hardware_id": 1})()

    nvidia, amd = (target._of(gpu(x)) for x in ("PJRT C API\ncuda 13000", "rocm 60342"))
    assert (nvidia.lowering, nvidia.machine.capability) == ("cuda", 86)
    assert (amd.lowering, amd.machine) == ("rocm", None)


def test_a_rewrite_pays_for_its_run_time_check_where_that_stalls():
    def is_closed(stall):
        with target.assuming(replace(target.accelerator("gpu"), stall=stall)):
            return closed(wb.explain(lambda k: repeat(100, lambda x: k * x + 1, 1.0), 0.9).trace)

    assert is_closed(20e-6) and not is_closed(20e-3)


def clock(k, x):
    t, dt = 0.0, 0.001
    while t < 1 and x < 50:
        x = x + dt * k * (t / 3)
        t += dt
    return x


def test_a_python_clock_has_no_64_bit_float_on_a_tpu():
    with jax.enable_x64(False):
        texts = [lowered_for(x, wb.grad(clock), jnp.ones(()), jnp.ones(())) for x in ("cpu", "tpu")]
    assert WIDE_BITCAST.search(texts[0]) and not WIDE_BITCAST.search(texts[1])
    assert "f64" not in texts[1] and "callback" not in texts[1]
    assert not re.search(r"divide.*i64>|convert.*ui64>.*[<x]i64>", texts[1])


def doubles(rng):
    """Pairs with special values, any bits, and neighbours that cancel or tie."""
    info = np.finfo(float)
    special = [0.0, 1.0, 0.1, 3.0, 2.0**-53, info.tiny, 5e-324, info.max, np.inf, np.nan, 1e-45]
    grid = np.array(np.meshgrid(*[[*special, *np.negative(special)]] * 2)).reshape(2, -1)
    anything = rng.integers(0, 2**64, (2, 20_000), np.uint64).view(float)
    near = rng.normal(size=(2, 20_000)) * 2.0 ** rng.integers(-60, 4, (2, 20_000))
    short = rng.integers(-(2**27), 2**27, (2, 20_000)) * 2.0 ** rng.choice([0, 27, -540], (2, 1))
    cancelling = [near[0], -near[0] * (1 + 2.0**-50 * rng.integers(-3, 4, 20_000))]
    return np.concatenate(
        [grid, anything, near, near * 1e-150, near * 1e-300, short, cancelling], 1
    )


@pytest.mark.parametrize("name", "add sub mul truediv eq ne lt le gt ge neg abs floordiv".split())
def test_arithmetic_in_integers_is_pythons_bit_for_bit(name):
    operate = abs if name == "abs" else getattr(operator, name)
    operands = doubles(np.random.default_rng(0))[: 1 if name in ("neg", "abs") else 2]
    operands = np.array([[7.5, -0.3], [0.1, 2.0]]) if name == "floordiv" else operands
    words = operands.view(np.uint32).reshape(len(operands), -1, 2)[..., ::-1]
    with np.errstate(all="ignore"):
        want = operate(*operands)
        for own in [want] if want.dtype == bool else [want, want.astype(np.float32)]:
            dtype = np.dtype(np.uint32 if own.dtype == float else own.dtype)
            got = np.asarray(
                jax.jit(partial(apply_in_integers, operate=operate, dtype=dtype))(*words)
            )
            got = got[:, ::-1].copy().view(float)[:, 0] if own.dtype == float else got
            np.testing.assert_array_equal(got, own)
            assert (np.signbit(got) == np.signbit(own))[own == own].all()


def test_integers_and_floats_are_widened_exactly_in_integers():
    for x in (np.int32([0, -7, 2**31 - 1, -(2**31)]), np.float32([0.1, -1e-40, np.inf]), [True]):
        words = apply_in_integers(jnp.asarray(x), operate=jnp.positive, dtype=np.dtype(np.uint32))
        assert np.array(words)[:, ::-1].copy().view(float)[:, 0].tolist() == np.float64(x).tolist()


def profile_of(planes):
    """Each plane has lines of events: a name, a start, a length and perhaps an `hlo_op`."""

    def event(name, start, duration, op=None):
        stats = [("hlo_op", op)] if op else []
        return SimpleNamespace(name=name, start_ns=start, duration_ns=duration, stats=stats)

    def plane(name, lines):
        own = [SimpleNamespace(name=k, events=[event(*x) for x in xs]) for k, xs in lines.items()]
        return SimpleNamespace(name=name, lines=own)

    return SimpleNamespace(planes=[plane(*x) for x in planes.items()])


@pytest.mark.parametrize(
    "device",
    [
        {
            "/device:GPU:0": {
                "Stream #13(Compute)": [
                    ("add_1", 100, 40, "command_buffer_3"),
                    ("kernel", 150, 60, "call.2"),
                ],
                "XLA Ops": [("add.1", 100, 40), ("call.2", 150, 60)],
            }
        },
        {
            "/device:TPU:0": {
                "XLA Modules": [("add.1", 90, 200)],
                "XLA Ops": [
                    ("%add.1 = f32[8]{0} add(%p, %q)", 100, 40),
                    ("%call.2 = f32[] x", 150, 60),
                ],
            }
        },
    ],
)
def test_an_accelerators_kernel_is_counted_once(device):
    host = {"/host:CPU": {"python": [("add.1", 0, 7), ("call.2", 10, 9)]}}
    times = Events(profile_of(host | device), calls=1).times(["add.1", "call.2"])
    assert times.seconds == pytest.approx({"add.1": 40e-9, "call.2": 60e-9})
    assert times.runs == {"add.1": 1, "call.2": 1}


def test_a_candidate_may_differ_by_the_rounding_of_the_devices_products(monkeypatch):
    want = [np.ones(3, np.float32)]
    got = [want[0] * np.float32(1.002)]
    if devices.backend() == "cpu":
        assert agreement.excess_error(got, want)[1] > 1
    monkeypatch.setattr(agreement, "product_error", lambda *_: 2.0**-11)
    assert agreement.excess_error(got, want)[1] < 1
    assert agreement.excess_error([got[0].astype(float)], [want[0].astype(float)])[1] > 1


def test_an_accelerator_has_memory_of_its_own():
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 900, "bytes_in_use": 200})
    assert devices.free_bytes(card) == 700
    assert devices.free_bytes(jax.devices("cpu")[0]) is None


def test_a_worker_has_only_what_is_outside_this_processs_pool(monkeypatch):
    def left(**stats):
        card = SimpleNamespace(
            memory_stats=lambda: {"bytes_limit": 900, "bytes_in_use": 50} | stats
        )
        return devices.free_bytes(card, is_for_another_process=True)

    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    assert [left(), left(pool_bytes=900), left(pool_bytes=500), left(pool_bytes=50)] == [
        300,
        300,
        700,
        850,
    ]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert left() == 100


def test_sqlite_is_given_paths_that_it_takes(tmp_path):
    assert address_of(PureWindowsPath(r"\\host\share\a b.db")) == "file:////host/share/a%20b.db"
    assert address_of(PureWindowsPath(r"C:\runs\a#1.db")) == "file:///C:/runs/a%231.db"
    sqlite3.connect(address_of(path := tmp_path / "é?%41.db"), uri=True).close()
    assert path.exists()
