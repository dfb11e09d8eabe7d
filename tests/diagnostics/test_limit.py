"""A program's limit, at rates that are given, against counts that are worked out by hand."""

import itertools
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import FIXTURES, noise

import workbench as wb
from workbench.api.subject import Subject
from workbench.cli import main
from workbench.compiler.backends.cpu.machine import host
from workbench.compiler.cost import target
from workbench.diagnostics.profile import profiling
from workbench.diagnostics.roofline import limit, rates
from workbench.diagnostics.roofline.columns import limit_in_words
from workbench.diagnostics.roofline.iterations import runs_of
from workbench.diagnostics.roofline.limit import Limit, limit_at, limit_of
from workbench.diagnostics.roofline.operations import (
    ADDITION,
    DIVISION,
    FUNCTION,
    MULTIPLICATION,
    Unit,
)
from workbench.diagnostics.roofline.probes import probes
from workbench.diagnostics.roofline.program import program_of
from workbench.diagnostics.roofline.work import work_of
from workbench.experiments import tables
from workbench.experiments.columns import ADDED

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or bool(host().obstacle), reason="it has no measured rates"
)

ADD, MUL, DIV, EXP = 1, 10, 100, 1000
SECONDS = {ADDITION: ADD, MULTIPLICATION: MUL, DIVISION: DIV, FUNCTION: EXP}


def rates_of(second):
    """Float32 has twice the throughput. A byte takes one `second`."""
    latency = {(unit, size): SECONDS[unit] * second for unit in Unit for size in (4, 8)}
    throughput = {(unit, size): x * size / 8 for (unit, size), x in latency.items()}
    return rates.Rates(throughput, latency, lambda _: 1 / second)


def limit_for(f, *args):
    return limit_at(jax.make_jaxpr(f)(*args), args, rates_of(1))


def counts(f, *args, jaxpr=None):
    """Additions, multiplications, divisions and functions."""
    program = program_of(jaxpr or jax.make_jaxpr(f)(*args))
    found = work_of(program, runs_of(program, args)).arithmetic
    return [round(found[unit, 4] + found[unit, 8]) for unit in Unit]


def repeated(step, length=1000):
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=length)[0]


def ones(*shapes):
    return [np.ones(shape) for shape in shapes]


def split_product(a, b):
    left, right = jnp.split(a @ b, 2, axis=1)
    return left * right


def with_invariant(x, w):
    return repeated(lambda x: x * jnp.exp(w), 50)(x)


def factorised(x):
    return lax.linalg.cholesky(x, symmetrize_input=False)


def strided(image, kernel):
    return lax.conv(image, kernel, (2,), "SAME")


@pytest.mark.parametrize(
    ("f", "shapes", "expected"),
    [
        (jnp.matmul, [(3, 5), (5, 7)], [3 * 4 * 7, 3 * 5 * 7, 0, 0]),
        (lambda a, b: (a @ b)[:, 0], [(3, 5), (5, 7)], [3 * 4, 3 * 5, 0, 0]),
        (split_product, [(3, 5), (5, 8)], [3 * 4 * 8, 3 * 5 * 8 + 12, 0, 0]),
        (lambda x: jnp.sum(x**4, 0), [(9, 2)], [16, 36, 0, 0]),
        (lambda x, y: x / 3 + x / y, [(6, 2), (2,)], [12, 12 + 10, 2, 0]),
        (lambda x: (jnp.sin(x), jnp.cos(x), jnp.log(jnp.sqrt(x))), [(5,)], [0, 0, 5, 10]),
        (lambda x: x + jnp.exp(jnp.arange(5000.0)), [(5000,)], [5000, 0, 0, 0]),
        (with_invariant, [(4,), (4,)], [0, 200, 0, 4]),
        (repeated(repeated(lambda x: x + x, 7), 5), [(3,)], [105, 0, 0, 0]),
        (lambda x: lax.cond(x[0] > 0, jnp.exp, lambda x: x + x, x), [(8,)], [0, 0, 0, 8]),
        # Three windows of three taps, of which the first and the last tap fall on padding.
        (strided, [(1, 2, 5), (4, 2, 3)], [4 * (2 * 7 - 3), 4 * 2 * 7, 0, 0]),
        (lambda x: lax.complex(x, x) @ lax.complex(x, x), [(3, 3)], [4 * 27 - 18, 4 * 27, 0, 0]),
        (factorised, [(60, 60)], [60**3 // 6 - 60**2, 60**3 // 6, 0, 0]),
        (jnp.fft.rfft, [(3, 64)], [3 * 64 * 5, 0, 0, 0]),
    ],
)
def test_arithmetic_is_the_least_that_a_compiler_could_leave(f, shapes, expected):
    assert counts(f, *ones(*shapes)) == expected


def test_products_fuse_with_sums_and_the_divider_works_beside_them():
    (x,) = ones(10)
    assert limit_for(lambda x: jnp.exp(x * x + x), x).arithmetic_s == 10 * (MUL + EXP)
    assert limit_for(lambda x: x * x / (x + 1), x).arithmetic_s == 10 * DIV
    assert limit_for(jnp.exp, x.astype("float32")).arithmetic_s == 10 * EXP / 2


def test_traffic_is_what_is_read_of_the_inputs_and_the_results():
    def f(table, rows, unused):
        def step(total, k):
            return total + table[k], total

        return jnp.sum(lax.scan(step, jnp.zeros(4), rows)[1] ** 2, 0)

    table, unused = ones((1000, 4), 500)
    found = limit_for(f, table, np.arange(30, dtype="int32"), unused)
    assert found.traffic_s == pytest.approx(30 * 4 * 8 + 30 * 4 + 4 * 8)
    assert limit_for(f, table[:5], np.zeros(30, "int32"), unused).traffic_s == 160 + 120 + 32


def leapfrog(x):
    return jnp.stack([x[1], jnp.exp(x[0])])


@pytest.mark.parametrize(
    ("step", "shape", "each"),
    [
        (lambda x: x * x + 1, (), ADD),
        (lambda x: jnp.exp(1 / (x * x)), (5000,), MUL + DIV + EXP),
        (lambda x: jnp.broadcast_to(jnp.sum(x), x.shape), (8,), 3 * ADD),
        (lambda x: np.ones((4, 4)) @ x, (4,), 2 * ADD),
        (repeated(jnp.exp, 7), (), 7 * EXP),
        # Each element passes through the exponential in every other iteration.
        (leapfrog, (2,), EXP / 2),
        (lambda x: jnp.where(x > 0, jnp.exp(x), x + 1), (), ADD),
        (lambda x: jnp.where(jnp.exp(x) > 2, x, x + 1), (), EXP),
        # Nothing comes back from the second element, so its exponentials overlap.
        (lambda x: jnp.stack([x[0] + 1, jnp.exp(x[0])]), (2,), ADD),
    ],
)
def test_the_chain_is_the_slowest_cycle_through_the_iterations(step, shape, each):
    assert limit_for(repeated(step), np.ones(shape)).chain_s == pytest.approx(1000 * each)


def test_loops_in_a_row_add_up_and_independent_ones_do_not():
    first, second = repeated(jnp.exp, 30), repeated(jnp.sqrt, 50)
    assert limit_for(lambda x: second(first(x)), 1.0).chain_s == 30 * EXP + 50 * DIV
    assert limit_for(lambda x: (second(x), first(x)), 1.0).chain_s == 30 * EXP


def test_updates_at_indices_from_the_data_make_no_chain():
    def f(x, rows):
        return lax.scan(lambda x, k: (x.at[k].set(jnp.exp(x[k])), None), x, rows)[0]

    found = limit_for(f, np.ones(100), np.arange(100))
    assert (found.chain_s, found.arithmetic_s) == (0, 100 * EXP)


def halvings(x):
    def step(state):
        x, total = state
        return x / 2, lax.cond(x > 10, jnp.exp, lambda total: total + 1, total)

    return lax.while_loop(lambda state: state[0] > 1, step, (x, 0.0))[1]


def test_the_iterations_of_a_while_loop_are_counted_at_the_arguments():
    assert counts(halvings, 64.0) == [3, 6, 0, 3]
    assert limit_for(halvings, 8.0).chain_s == 3 * ADD
    assert counts(halvings, 0.5) == [0, 0, 0, 0]


def test_a_batched_while_loop_counts_only_the_members_that_still_run():
    def f(x):
        return lax.while_loop(lambda x: x > 2, jnp.sqrt, x)

    assert counts(jax.vmap(f), np.array([1.0, 3, 200, 3]))[2] == 0 + 1 + 3 + 1


def decay(rate, rows):
    return lax.scan(lambda x, row: (jnp.exp(-rate * x) + row, None), 1.0, rows)[0]


def test_the_work_inside_a_kernel_is_counted():
    executable = Subject(decay, (0.5, noise(0, 300)), None).compiled(wb.Config())
    assert "workbench_kernel" in executable.compiled.as_text()
    assert counts(None, *executable.args, jaxpr=executable.jaxpr) == [300, 300, 0, 300]


def test_the_work_is_that_of_the_rewritten_program():
    def f(rate):
        return repeated(lambda x: rate * x + 1, 100_000)(1.0)

    def work(**settings):
        executable = Subject(f, (0.5,), None).compiled(wb.Config(**settings))
        return sum(counts(None, *executable.args, jaxpr=executable.jaxpr))

    assert work(phi_calculus=False) == 200_000 and 0 < work() < 1000


def test_what_cannot_be_counted_is_named():
    found = limit_for(lambda x: jnp.exp(jnp.linalg.eigvalsh(x, symmetrize_input=False)), np.eye(3))
    assert found.omitted == ("eigh",) and found.arithmetic_s == 3 * EXP
    assert "leaves out eigh" in limit_in_words("It", found, 0.5)


def test_a_limit_in_words():
    assert limit_in_words("It", Limit(2e-6, 3e-7, 0.004), 0.8) == (
        "It runs at 80% of this machine's limit for it. Its longest chain of dependent operations "
        "needs at least 4 ms, its arithmetic 2 µs, and its memory traffic 0.3 µs."
    )


@pytest.mark.parametrize("size", [4, 8])
def test_the_probes_do_the_work_that_they_claim(size):
    steps = {
        MULTIPLICATION: lambda x: x * (1 + 2**-20),
        DIVISION: lambda x: 1.7 / x,
        FUNCTION: lambda x: np.exp(-x),
    }
    for unit, step in steps.items():
        probe, start = probes(host()).throughput[unit, size], np.linspace(0.5, 3, 1024)
        before, state = start.astype(f"f{size}"), start.astype(f"f{size}")
        probe.run(state.ctypes.data, 3)
        assert np.count_nonzero(state != before) == probe.work
        np.testing.assert_allclose(state[: probe.work], step(step(step(start)))[: probe.work], 2e-5)


@pytest.fixture
def given_rates(monkeypatch):
    monkeypatch.setattr(rates, "measured", lambda: rates_of(1e-12))
    monkeypatch.setattr(profiling, "_TIMING_SECONDS", 0)


def test_compare_and_profile_report_the_limit(given_rates):
    rows = wb.compare(decay, 0.5, noise(0, 300), argnums=None)
    theirs, ours = (row for _, row in wb.load_log().iterrows())
    assert theirs[[x for x in ADDED if x != "digest"]].isna().all()
    assert (ours.limited_by, ours.limit_s) == ("chain", ours.chain_s)
    assert ours.chain_s == pytest.approx(300e-12 * (MUL + EXP + ADD))
    assert ours.traffic_s == pytest.approx(302 * 8e-12)
    assert ours.share_of_limit == pytest.approx(ours.limit_s / ours.time_s)
    assert "share of limit" in repr(rows) and "coarsened runs at" in repr(rows)

    table = wb.profile(lambda x: jnp.sum(jnp.exp(x)), noise(0, 50))
    assert table.attrs["limited_by"] == "arithmetic"
    assert table.attrs["limit_s"] == pytest.approx(1e-12 * (50 * EXP + 49 * ADD))
    assert "Its arithmetic needs at least" in repr(table) and "at least" in table._repr_html_()


def test_the_commands_report_the_limit(given_rates, capsys):
    assert main(["profile", "garch", "--size", "small"]) == 0
    assert "of this machine's limit" in capsys.readouterr().out
    assert main(["compare", "garch", "--size", "small", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["share_of_limit"] > 0


def test_a_failure_to_count_keeps_the_measurement(monkeypatch):
    monkeypatch.setattr(limit, "program_of", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="the limit of sum is not known"):
        rows = wb.compare(jnp.sum, noise(0, 5), log=None)
    assert rows.time_s.notna().all() and rows.limit_s.isna().all() and "limit" not in repr(rows)


def test_the_rates_are_measured_again_if_a_program_beats_its_limit(monkeypatch):
    monkeypatch.setattr(rates, "measured", lambda again=False: rates_of(1 if again else 2))
    executable = Subject(jnp.exp, (noise(0, 5),), None).compiled(wb.Config())
    assert limit_of(executable, 20 * EXP).seconds == 2 * 5 * EXP
    assert limit_of(executable, 8 * EXP).seconds == 5 * EXP


def test_a_rate_is_the_best_sample_of_one_core_times_the_cores(monkeypatch):
    clock = itertools.cycle([9e-6, 5e-6, 2e-6, 7e-6, 8e-6])
    for name in ("_throughput", "_latency", "_reading"):
        monkeypatch.setattr(rates, name, {})
    monkeypatch.setattr(rates, "_cores", lambda: 4)
    monkeypatch.setattr(rates, "_seconds", lambda probe, _, n: next(clock) * n * probe.work)
    found = rates.measured()
    assert list(found.latency.values()) == pytest.approx([2e-6] * 8)
    assert list(found.throughput.values()) == pytest.approx([2e-6 / 4] * 8)
    assert found.bandwidth(1000) == pytest.approx(4 / 2e-6)


def test_an_accelerator_has_no_limit():
    with target.assuming(target.accelerator("gpu")):
        assert limit_of(Subject(jnp.sum, (noise(0, 5),), 0).compiled(wb.Config()), 1) is None


def test_a_log_of_the_first_release_gains_the_columns_only_when_it_is_written(given_rates):
    path = shutil.copy(FIXTURES / "1" / "log.sqlite", "old.sqlite")
    old = wb.load_log(path)
    assert old[list(ADDED)].isna().all().all()
    assert (FIXTURES / "1" / "log.sqlite").read_bytes() == Path(path).read_bytes()
    assert tables.comparison(old.drop(columns=list(ADDED))) == tables.comparison(old)
    wb.compare(jnp.sum, noise(0, 5), log=path)
    new = wb.load_log(path)
    assert new.limit_s.count() == 1 and set(new.id) > set(old.id)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)


@pytest.mark.filterwarnings("error")
def test_a_loop_after_a_summary_in_64_bits_is_counted():
    def f(a, x, y):
        return lax.while_loop(lambda m: m > 2, jnp.sqrt, jnp.sum((x @ a - y) ** 2))

    with jax.enable_x64(False):
        bound = wb.bind(f, x=jnp.asarray(noise(0, 20_000, 3)), y=jnp.asarray(noise(1, 20_000)))
        executable = Subject(bound, (jnp.full(3, 2.0),), None).compiled(wb.Config())
        additions, _, roots, _ = counts(None, *executable.args, jaxpr=executable.jaxpr)
    # The sum is near 13 * 20,000, which lies between 2 ** 16 and 2 ** 32.
    assert additions < 1000 and roots == 5
