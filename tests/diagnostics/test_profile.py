"""`profile` names the line that is marked `# slow`, which has many times the work of the rest."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import noise

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.profile import profiling


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(profiling, "_TIMING_SECONDS", 0)


def product(w, x):
    scale = jnp.tanh(w[0])
    hidden = x @ w  # slow
    return jnp.sum(hidden[:, 0] * scale)


def slow_part(x):
    return jnp.sin(jnp.cos(jnp.sin(jnp.cos(jnp.sin(x)))))  # slow


def called_in_a_loop(rate, rows):
    def step(level, row):
        level = level + rate * row
        level = slow_part(level)
        return level, level

    return jnp.sum(lax.scan(step, 0.0, rows)[1])


def same_function_twice(a, b):
    unused = jnp.linalg.cholesky(b + 0 * a)
    scale = jnp.where(a > 0, a, 1.0)
    root = jnp.linalg.cholesky(b * scale)  # slow
    return jnp.sum(root[0]), unused.shape


def solved_in_a_loop(rate, rows):
    def step(level, row):
        level = jnp.linalg.solve(np.eye(12) + rate * np.tri(12), level + row)  # slow
        return jnp.abs(level), None

    return jnp.sum(lax.scan(step, rows[0], rows)[0])


PROGRAMS = [
    (product, noise(0, 700, 700), noise(1, 700, 700)),
    (called_in_a_loop, 0.3, noise(0, 30_000)),
    (same_function_twice, 2.0, np.eye(400)),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda x: x[0].__name__)
def test_it_names_the_line_with_the_work(program):
    f, *args = program
    with jax.enable_x64(f is not product):
        table = wb.profile(f, *args, has_aux=f is same_function_twice)
    assert table.file[0] == __file__ and table.text[0].endswith("# slow")
    assert table.share.sum() == pytest.approx(1) == table.jax_share.sum()
    np.testing.assert_allclose(table.seconds, table.forward_s + table.backward_s)
    assert table.jax_forward_s[0] > 0 and table.jax_backward_s[0] > 0
    assert table.is_estimate[0] == (f is called_in_a_loop)


@pytest.mark.parametrize("mode", ["tape", "tangents"])
def test_a_library_call_from_inside_jax_keeps_the_users_line(mode):
    config = wb.Config(decisions={"mode": mode})
    table = wb.profile(solved_in_a_loop, 0.3, noise(0, 5000, 12), config=config)
    assert table.text[0].endswith("# slow")


@pytest.mark.parametrize("iterations", [0, 900], ids=["no loop", "a closed loop"])
def test_all_the_time_is_on_the_users_lines(iterations):
    def f(x):
        y = lax.fori_loop(0, iterations, lambda _, y: 0.5 * y + x, x) if iterations else x
        return jnp.sum(jnp.sin(y) * y)

    table = wb.profile(f, noise(0, 200))
    assert set(table.file) == {__file__} and table.share.sum() == pytest.approx(1)


def test_a_tape_is_counted_at_its_loop():
    def f(x):
        x = lax.scan(lambda x, _: (jnp.sin(x), None), x, length=50)[0]
        return jnp.sum(x)

    table = wb.profile(f, noise(0, 100), config=wb.Config(decisions={"mode": "tape"}))
    (row,) = table[table.text.str.contains("lax.scan")].itertuples()
    assert row.tape_bytes == row.jax_tape_bytes == 50 * 100 * 8


def test_what_jax_cannot_compile_has_only_our_figures():
    def f(x):
        while x < 1000:
            x = x * 1.01
        return x

    table = wb.profile(f, 1.0)
    assert table.seconds.sum() > 0 and table.jax_seconds.isna().all()


def test_the_commands(tmp_path, capsys):
    text = "import jax.numpy as jnp\ndef f(x):\n    return jnp.sum(jnp.sqrt(x))\n"
    (tmp_path / "model.py").write_text(text + "f_args = jnp.arange(3.0),")
    assert main(["profile", "model.py:f"]) == 0
    assert "model.py:3  return jnp.sum(jnp.sqrt(x))" in capsys.readouterr().out
    assert main(["find-nan", "model.py:f", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["line"], found["phase"], found["result"]) == (3, "derivative", "inf")


def test_a_branch_with_no_loop_is_profiled():
    def f(a, x):
        return lax.cond(a > 0, lambda: jnp.sum(jnp.sin(a * x)), lambda: a)

    assert wb.profile(f, 0.5, noise(0, 2000)).share.sum() == pytest.approx(1)
