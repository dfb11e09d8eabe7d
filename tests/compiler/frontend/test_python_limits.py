"""What cannot be converted is refused at its line, and what is converted is the code that runs."""

import contextlib
import importlib.util
import inspect
import math
import random
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import config

import workbench as wb
from workbench.compiler.frontend.python.source import is_library_file

REFUSED = {}
calls = 0
history = []


def refused(message):
    def register(f):
        REFUSED[f.__name__] = f, message
        return f

    return register


@refused("size of steps depends on this traced loop.*running total")
def growing_list(x):
    steps = []
    while x < 5:  # here
        x = x * 2
        steps.append(x)
    return sum(steps)


@refused("size of kept depends on this traced branch")
def filtered_list(x):
    kept = [x]
    if x > 0:  # here
        kept += [x]
    return sum(kept)


@refused(r"y changes its shape, between \(2,\) and \(3,\).*one shape")
def growing_array(x):
    y = jnp.ones(2) * x
    while y.sum() < 9:  # here
        y = jnp.append(y, x)
    return y.sum()


@refused(r"the result changes its shape")
def results_of_two_shapes(x):
    if x > 0:  # here
        return x
    return jnp.stack([x, x])


@refused("the result may be a number or None")  # noqa: RET503
def a_path_with_no_result(x):
    if x > 0:  # here
        return x


@refused("mode may be 'up' or 'down'")
def a_string_by_the_data(x):
    mode = "down"
    if x > 0:  # here
        mode = "up"
    if x > 1:
        x = x + 1
    return x * len(mode)


@refused("print is a side effect.*jax.debug.print")
def printing(x):
    if x > 0:
        print("positive")  # here
    return x


@refused("calls outlives the call")
def counting(x):
    global calls
    if x > 0:  # here
        calls += 1
    return x


def remember(x):
    history.append(x)


@refused(r"history\[0\] outlives the call")
def remembering(x):
    if x > 0:  # here
        remember(x)
    else:
        remember(-x)
    return x


@refused("would draw once.*jax.random")
def drawing(x):
    while x < 5:
        x = x + random.random()  # here
    return x


@refused("would draw once")
def drawing_from_numpy(x):
    rng = np.random.default_rng(0)
    while x < 5:
        x = x + rng.uniform()  # here
    return x


@refused("iterator is advanced")
def consuming(x):
    numbers = iter(range(100))
    while x < 5:  # here
        x = x + sum(n for _, n in zip(range(2), numbers, strict=False))
    return x


@refused(r"NumPy array is changed in place.*at\[i\].set")
def writing_to_numpy(x):
    seen = np.zeros(2)
    if x > 0:
        seen[0] = 1  # here
    return x * seen[0]


@refused("chooses a list here, and it is changed afterwards")
def aliasing(x):
    a, b = [x], [2 * x]
    chosen = a if x > 0 else b  # here
    chosen[0] = x * x
    return a[0]


@refused("is changed under a traced test")
def setting_on_a_library_object(x):
    holder = types.ModuleType("holder")
    holder.scale = 1.0
    if x > 0:
        holder.scale = 2.0  # here
    return x * holder.scale


@refused("jnp.sin for math.sin")
def math_of_a_tracer(x):
    return math.sin(x)  # here


@refused("handed to NumPy")
def numpy_of_a_tracer(x):
    return np.sin(x)  # here


@refused("ValueError: negative, under a traced test")
def raising(x):
    try:
        if x < 0:
            raise ValueError("negative")  # here
    except Exception:
        return 0.0
    return x


@refused("raises nothing for this try to catch")
def catching(x):
    k = 0
    while x < 5:
        try:  # here
            x = x + 1 / k
        except ZeroDivisionError:
            x = x + 1
        k += 1
    return x


@refused("chose this NumPy array")
def aliasing_numpy(x):
    a = np.zeros(3)
    b = np.ones(3) if x > 0 else a
    b += 1  # here
    return x * a.sum()


def halve(x):
    return x if x < 1 else halve(x / 2)  # here


@refused("recursion.*while loop")
def recursing(x):
    return halve(x)


@refused(r"shape \(2,\) has no one truth value")
def branching_on_an_array(x):
    return x if jnp.stack([x, x]) > 0 else -x  # here


@refused("slice with traced bounds")
def slicing(x):
    k = 1
    while x < 5:
        x, k = x + jnp.arange(9.0)[:k].sum(), k + 1  # here
    return x


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_names_the_line_and_the_remedy(name):
    f, message = REFUSED[name]
    lines, first = inspect.getsourcelines(halve if name == "recursing" else f)
    (line,) = (first + k for k, text in enumerate(lines) if "# here" in text)
    for attempt in (wb.grad(f), jax.jit(wb.grad(f)), lambda x: wb.explain(f, x)):
        with pytest.raises(wb.ConversionError, match=message) as caught:
            attempt(0.5)
        assert str(caught.value).startswith(f"{__file__}:{line}: ")
    assert (calls, history) == (0, [])


def test_the_remainder_of_an_integer_that_lost_digits_raises():
    def f(x):
        n = 1
        while n < x:
            n = 3 * n + n % 2
        return n * x

    g = wb.grad(f, config=config())
    assert g(100.0) == 108
    with pytest.raises(Exception, match="too large to keep its last digits"):
        jax.jit(g)(1e30).block_until_ready()


def test_numpy_on_an_inactive_argument_runs_without_jit():
    def f(x, data):
        return x * np.median(data)

    with pytest.warns(wb.CoarseningWarning, match="handed to NumPy"):
        assert wb.grad(f)(1.0, np.arange(5.0)) == 2


def test_a_tracing_error_cannot_be_suppressed():
    def f(x):
        with contextlib.suppress(Exception):
            x = 3 * sorted([x, 2 * x])[0]
        return x

    with pytest.warns(wb.CoarseningWarning, match="truth of a traced value"):
        assert wb.grad(f)(1.0) == 3


def test_misuse_is_named_though_jax_could_not_trace_the_function():
    with pytest.raises(TypeError, match="scalar-output"):
        wb.grad(lambda x: jnp.ones(2) * (x if x > 0 else -x))(1.0)


def test_with_no_source_it_is_traced_as_it_is():
    scope = {}
    exec("def plain(x): return x**2\ndef branching(x): return x**2 if x > 0 else -x", scope)
    assert wb.grad(scope["plain"], config=config())(3.0) == 6
    g = wb.grad(scope["branching"])
    with pytest.warns(wb.CoarseningWarning, match="no source") as caught:
        assert (g(3.0), g(-3.0)) == (6.0, -1.0)
    assert len(caught) == 1


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(x):\n    return 2 * x if x > 0 else x\n")
    spec = importlib.util.spec_from_file_location("model", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def f(x):\n    return 3 * x if x > 0 else x\n")
    with warnings.catch_warnings(action="ignore"):
        assert wb.grad(module.f)(1.0) == 2
    path.write_text("def f(x):\n    return 40 * x if x > 0 else x\n")
    spec.loader.exec_module(module)
    assert wb.grad(module.f, config=config())(1.0) == 40


def test_a_package_that_pip_put_in_any_folder_is_a_library(tmp_path):
    (tmp_path / "solver").mkdir()
    (file := tmp_path / "solver" / "__init__.py").touch()
    mine = is_library_file(str(file.with_name("mine.py")))
    (tmp_path / "solver-1.0.dist-info").mkdir()
    assert (mine, is_library_file(str(file))) == (False, True)


def test_lambdas_on_one_line_are_told_apart():
    up, down = (lambda x: 2 * x if x > 0 else x), (lambda k: lambda x: k * x if x < 0 else x)(5)
    assert wb.grad(up, config=config())(1.0) == 2
    assert wb.grad(down, config=config())(-1.0) == 5


def test_a_cell_that_is_edited_and_run_again():
    shell = InteractiveShell()
    cell = (
        "import jax.numpy as jnp\n%time pass\ndef g(x):\n    return {} * jnp.abs(x) if x > 0 else x"
    )
    shell.run_cell("def f(x):\n    while x < 4:\n        x = g(x)\n    return x").raise_error()
    for factor, slope in ((2, 4), (3, 9)):
        shell.run_cell(cell.format(factor), store_history=True).raise_error()
        assert wb.grad(shell.user_ns["f"], config=config())(1.0) == slope


def test_compare_says_when_jax_cannot_jit():
    table = wb.compare(lambda x: x**3 if x > 0 else x, 2.0, log=None)
    assert list(table.variant) == ["grad, no jit", "coarsened"]
    assert table.error.max() < 1e-12
