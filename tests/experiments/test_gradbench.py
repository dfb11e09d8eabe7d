"""`bench --gradbench`, on a made-up checkout with GradBench's layout and protocol."""

import sys
from pathlib import Path

import jax
import pytest

import workbench as wb
from workbench.cli import main

TOOL = """
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import grad

jax.config.update("jax_enable_x64", True)

def misfit(w, rows):
    return jnp.sum(jnp.tanh(rows @ w["slopes"]) ** 2)

@jax.jit
def curvature(w, rows):
    return jax.jvp(grad(lambda w: misfit(w, rows)), [w], [w])[1]

def entry(f):
    def wrapped(given):
        assert given["min_seconds"] == 0
        return f({"slopes": np.array(given["w"])}, np.array(given["rows"]))
    return SimpleNamespace(wrapped=wrapped)

value, second = entry(misfit), entry(curvature)
"""
EVAL = """
import itertools, json

numbers = itertools.count()

def send(**message):
    print(json.dumps({"id": (k := next(numbers)), **message}), flush=True)
    assert (reply := json.loads(input()))["id"] == k and "output" not in reply
    return reply

send(kind="start")
assert send(kind="define", module="fit")["success"]
for n, function in itertools.product([3, 5], ["value", "second"]):
    given = {"w": [0.1, 0.2], "rows": [[k, 1.0] for k in range(n)], "min_seconds": 9}
    send(kind="evaluate", module="fit", function=function, input=given, description=f"n={n}")
"""


@pytest.fixture
def checkout(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {"tools/jax/fit.py": TOOL, "evals/fit/run.py": EVAL}
    files |= {"tools/jax/other.py": "", "evals/other/run.py": "import no_such_package"}
    for name, text in files.items():
        (path := Path("my checkout/python/gradbench/gradbench", name)).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    return ["bench", "--no-eager", "--gradbench", "my checkout"]


def test_each_input_is_measured_with_its_data_as_arguments(checkout):
    grad = jax.grad
    with jax.enable_x64(False):
        assert main([*checkout, "fit", "--rival", "jax-forward"]) == 0
    rows = wb.load_log().query("variant == 'coarsened'")
    assert list(zip(rows.program, rows["size"], rows.shapes, strict=True)) == [
        ("fit", f"n={n}", f"[[2], [{n}, 2]]") for n in (3, 5)
    ]
    assert rows.x64.all() and jax.grad is grad


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--gradbench", "."], "is not a checkout of GradBench"),
        (["lstm"], "it has: fit, other"),
        (["fit", "--size", "n=4"], "it has: n=3; n=5"),
        (["other"], "No module named 'no_such_package'"),
    ],
)
def test_a_wrong_request_names_its_cause(checkout, words, cause, capsys):
    assert main([*checkout, *words]) == 2
    assert cause in capsys.readouterr().err
