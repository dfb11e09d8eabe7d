"""Choosing segments, measuring their swell, and staying within budget."""

from collections import Counter

import jax.numpy as jnp
import pytest
from support import check, noise

import workbench as wb
from workbench.gallery import EXAMPLES


def limited(limit, **settings):
    return wb.Config(strict=True, segment_limit=limit, decisions={"reroll": False}, **settings)


def hub(x):
    centre = jnp.sin(jnp.exp(x) * x + 1)
    return jnp.cos(centre) * jnp.tanh(centre) + centre**3 * jnp.exp(centre)


def doubling(x, depth=30):
    for _ in range(depth):
        x = 0.5 * x + jnp.sin(x)
    return x


def test_a_large_segment_is_split_at_its_most_reused_variable():
    assert len(check(hub, 0.3, settings=limited(1000))["segments"]) == 1
    first, second = check(hub, 0.3, settings=limited(20))["segments"]
    assert first["outputs"] == second["inputs"] == ["centre"]
    assert "split at centre, which is used 4 times" in first["boundary"]


def test_segments_respect_the_limit_and_small_neighbours_are_merged():
    counts = []
    for limit in (10, 100, 1000, 10**12):
        segments = check(doubling, 0.3, settings=limited(limit))["segments"]
        assert all(s["swell"]["primal_before"]["tree"] <= limit for s in segments)
        counts.append(len(segments))
    # Each step doubles the tree, so the limit of 1000 has room for seven, and merged
    # neighbours hold at least four on average.
    assert counts[0] > counts[1] > counts[2]
    assert 30 / 7 <= counts[2] <= 30 / 4
    assert counts[3] == 1


def test_swell_tells_the_tree_from_the_dag():
    (segment,) = check(doubling, 0.3, settings=limited(10**12))["segments"]
    swell = segment["swell"]
    assert swell["primal_before"] == {"tree": 5 * 2**30 - 4, "dag": 92, "operations": 90}
    assert swell["derivative_before"]["tree"] > swell["primal_before"]["tree"]
    assert swell["derivative_after"]["operations"] < swell["derivative_before"]["operations"]
    assert swell["derivative_after"]["operations"] <= 4 * 30


def test_unrelated_branches_do_not_multiply():
    def f(x):
        return sum(jnp.where(x[i] > 0.1 * i - 1, x[i] ** 2, jnp.sin(x[i])) for i in range(24))

    segments = check(f, noise(0, 24), settings=limited(10**6))["segments"]
    assert sum(s["swell"]["derivative_after"]["dag"] for s in segments) < 24 * 12


def test_depth_costs_no_recursion():
    explanation = wb.explain(lambda x: doubling(x, 1200), 0.3, config=limited(10**400))
    assert len(explanation.trace["segments"]) == 1
    assert "segment_1" in str(explanation)


def test_past_the_budget_segments_are_left_to_jax():
    trace = check(doubling, 0.3, settings=limited(100, symbolic_budget=20))
    assert len(trace["segments"]) == 2
    assert trace["notes"] == ["past the budget of 20 operations, segments are left to JAX"]


def test_an_opaque_operation_ends_a_segment():
    first, _ = check(lambda x: jnp.sum(jnp.sort(jnp.sin(x)) ** 3), noise(0, 4))["segments"]
    assert first["boundary"] == "the opaque sort comes next"


def test_a_segment_can_be_left_to_jax():
    trace = check(hub, 0.3, symbolic=False)
    assert trace["segments"][0]["declined"] == "it is switched off in the config"
    assert "spliced" not in trace["code"]


@pytest.mark.parametrize("name", ["cartpole", "epidemic"])
def test_each_split_and_merge_that_a_trace_offers_does_what_it_says(name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))

    def sizes(changes):
        config = wb.Config(segment_limit=25, strict=True, decisions=changes)
        trace = wb.explain(f, *args, config=config).trace
        marked = Counter(line.get("segment") for line in trace["segmented"])
        counts = [segment["operations"] for segment in trace["segments"]]
        assert counts == [marked[k] for k in range(len(counts))]
        return counts, trace["segments"]

    before, segments = sizes({})
    k = next(k for k, segment in enumerate(segments) if segment["merge"])
    merged, after = sizes(merge := segments[k]["merge"])
    assert merged[:k] == before[:k] and merged[k] > before[k]
    split = merge | after[k]["split"]
    assert sizes(split)[0][k] < merged[k]
    check(f, *args, settings=wb.Config(segment_limit=25, strict=True, decisions=split))


@pytest.mark.parametrize("name", ["brachistochrone", "epidemic"])
def test_the_curve_is_what_each_limit_gives(name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    point = wb.explain(f, *args).full_trace["limits"][1]
    segments = wb.explain(f, *args, config=wb.Config(segment_limit=point["limit"])).trace[
        "segments"
    ]
    assert point["segments"] == len(segments) > 0
    assert point["derivative_tree"] == sum(x["swell"]["derivative_after"]["tree"] for x in segments)


@pytest.mark.parametrize(
    ("shape", "weights", "is_symbolic"),
    [((900, 8), (8,), False), ((900, 8), (), True), ((7200,), (7200,), True), ((9, 8), (8,), True)],
)
def test_large_slopes_along_several_axes_are_left_to_jax(shape, weights, is_symbolic):
    def f(w, x):
        return jnp.sum(jnp.tanh(w * x) * x * w)

    (segment,) = check(f, noise(0, *weights), noise(1, *shape))["segments"]
    assert (segment["declined"] is None) == is_symbolic


def test_a_log_sum_has_a_gate_only_where_one_can_help():
    def f(term):
        return wb.explain(lambda a, b: jnp.logaddexp(term(a, b), b).sum(), *noise(0, 2, 5)).code

    assert "gate" in f(lambda a, b: jnp.log(a) + b) and "gate" in f(lambda a, b: a * b)
    assert "gate" not in f(lambda a, b: jnp.sum(a * jnp.sin(a[:, None]), 0) / 3)
