"""Rivals in a comparison: those that are built in, and the user's own."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax
from support import noise

import workbench as wb
from workbench.cli import main
from workbench.experiments.rivals import forward, remote

X = noise(0, 40)


def smooth(rate, x):
    return lax.scan(lambda s, y: (jnp.tanh(rate * s + y), None), 0.0, x)[0]


def compared(*args, **keywords):
    rows = wb.compare(*args, **keywords)
    assert not [x for x in psutil.Process().children() if "rivals.serve" in " ".join(x.cmdline())]
    return rows.set_index("variant")


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("pytorch", "torch"),
        ("casadi", "casadi"),
        pytest.param("torch-compile", "torch", marks=pytest.mark.long),
    ],
)
def test_a_translation_is_checked_timed_and_labelled(name, package, tmp_path, monkeypatch):
    def f(params, x):
        value = smooth(params["rate"], x[:3]) * jnp.sum(x * x)
        return value, {"twice": 2 * x}

    version = pytest.importorskip(package).__version__
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    own = {"argnums": (1, 0), "has_aux": True, "rival_timeout_s": 600}
    row = compared(f, {"rate": 0.5}, X, rivals=[name], **own).loc[name]
    assert row.status == "ok" and row.error < 1e-12 and row.speedup_low <= row.speedup_high
    assert row.compile_s > 0 and row.temp_bytes >= 0
    assert "translated" in row.message and version.partition("+")[0] in row.message
    assert not [x for x in scratch.iterdir() if x.name.startswith("tmp")]


def test_what_a_system_cannot_do_is_a_row_and_no_failure(tmp_path, capsys):
    pytest.importorskip("casadi")
    assert main("compare repeated_sum --size small --rival casadi".split()) == 0
    assert "since it has a while loop" in capsys.readouterr().out
    rows = compared(
        smooth, 0.5, X, rivals=["casadi", "jax-forward", "jax-eager"], rival_timeout_s=1e-7
    )
    assert list(rows.status) == ["ok", "ok", "timeout", "timeout", "timeout"]
    assert "within 1e-07 s" in rows.message["casadi"]


def test_a_stopped_gradient_holds_in_casadis_loops():
    def f(rate, x):
        return lax.scan(lambda s, y: (rate * lax.stop_gradient(s) + y * s / 9, None), 1.0, x)[0]

    pytest.importorskip("casadi")
    assert compared(f, 0.5, X, rivals=["casadi"]).status["casadi"] == "ok"


def test_a_system_that_is_not_installed_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(remote, "find_spec", lambda _: None)
    with pytest.warns(RuntimeWarning, match="pip install torch"):
        assert compared(smooth, 0.5, X, rivals="pytorch").status["pytorch"] == "error"


@pytest.mark.parametrize("is_slow", [False, True])
def test_forward_mode_in_batches_and_jax_with_no_jit(is_slow, monkeypatch):
    monkeypatch.setattr(forward, "_WIDTHS", (7,))
    monkeypatch.setattr(forward, "SLOWEST_IN_TURNS", 0 if is_slow else np.inf)
    rows = compared(smooth, 0.5, X, argnums=(1, 0), rivals={"a": "jax-forward", "b": "jax-eager"})
    assert list(rows.status) == ["ok"] * 4 and "41 directions, 7 at a time" in rows.message["a"]
    assert list(rows.speedup_low.isna()) == [False, False, is_slow, True]


def test_a_name_that_is_not_built_in_is_refused(capsys):
    with pytest.raises(ValueError, match="Did you mean pytorch"):
        wb.compare(smooth, 0.5, X, rivals=["PyTorch"])
    assert main("compare garch --rival zygote".split()) == 2
    assert "There are: jax-forward" in capsys.readouterr().err


def squares(rate, x):
    return jnp.sum((rate * x) ** 2)


def test_a_numba_function_is_given_numpys_arrays():
    @pytest.importorskip("numba").njit
    def by_hand(rate, x):
        return rate**2 * np.sum(x * x), 2 * rate * np.sum(x * x)

    rivals = {"whole": by_hand, "value": lambda *args: by_hand(*args)[0]}
    with pytest.warns(RuntimeWarning, match="Return the value and the gradient"):
        rows = compared(squares, 0.5, jnp.asarray(X), rivals=rivals)
    assert list(rows.status[2:]) == ["ok", "error"] and rows.compile_s["whole"] > 0


def test_a_rival_may_take_or_return_pytorchs_tensors():
    torch = pytest.importorskip("torch")

    def takes(x, rate):
        value = ((rate * x.requires_grad_()) ** 2).sum()
        return value, torch.autograd.grad(value, x)

    def returns(x, rate):
        return takes(torch.tensor(np.asarray(x)), rate)

    def wrong(x, rate):
        return takes(x, 2 * rate)

    with pytest.warns(RuntimeWarning, match="differs"):
        rows = compared(squares, jnp.asarray(X), 0.5, rivals=[takes, returns, wrong])
    assert list(rows.status[2:]) == ["ok", "ok", "differs"]


def test_the_peak_memory_of_a_rival_is_that_of_one_call():
    def hungry(rate, x):
        np.ones(2**22).sum()
        return jax.device_get(jax.value_and_grad(squares)(float(rate), x))

    peak = compared(squares, 0.5, X, rivals=[hungry]).temp_bytes["hungry"]
    assert 2**24 < peak < 2**27 if psutil.LINUX else peak is None or np.isnan(peak)
