"""What differs on a GPU, a TPU or Windows, as far as it can be tested without one."""

import sqlite3
from pathlib import PureWindowsPath
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import workbench as wb
from workbench import devices
from workbench.compiler.cost import target
from workbench.diagnostics import agreement
from workbench.formats.database import address_of
from workbench.gallery import EXAMPLES


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sweep
def test_the_gallery_lowers_for_cuda_and_tpu(name, monkeypatch):
    monkeypatch.setattr(devices, "backend", lambda: "gpu")
    with jax.enable_x64(False), target.assuming(target.accelerator("gpu")):
        f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
        traced = jax.jit(wb.value_and_grad(f, config=wb.Config(strict=True))).trace(*args)
        for platform in ("cuda", "tpu"):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert "func.func" in text and "xla_cpu" not in text and "lapack" not in text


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


def test_sqlite_is_given_paths_that_it_takes(tmp_path):
    assert address_of(PureWindowsPath(r"\\host\share\a b.db")) == "file:////host/share/a%20b.db"
    assert address_of(PureWindowsPath(r"C:\runs\a#1.db")) == "file:///C:/runs/a%231.db"
    sqlite3.connect(address_of(path := tmp_path / "é?%41.db"), uri=True).close()
    assert path.exists()
