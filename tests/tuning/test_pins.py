"""What a config pins stays in effect through a search."""

import json
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support import noise

import workbench as wb
from workbench.compiler.backends.cpu.machine import host
from workbench.tuning import confirm
from workbench.tuning.arguments import enqueued, not_searched
from workbench.tuning.problem import Problem
from workbench.tuning.racing import Request
from workbench.ui.choices import Choices

needs_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or bool(host().obstacle), reason="there are no kernels here"
)


def chains(x):
    return jnp.sum(jax.lax.scan(lambda y, _: (jnp.sin(y) + x, None), x, length=20)[0])


def outcome(problem, settings):
    evaluate = confirm.started(problem).evaluator
    return evaluate(Request(settings, {}, 1.0, {}, 2**30, 10))


def test_a_segment_limit_is_pinned_at_its_default_too():
    pinned, free = wb.Config(segment_limit=1000), wb.Config()
    assert pinned == free and hash(pinned) == hash(free)
    assert repr(pinned) == "Config(segment_limit=1000)"
    copies = (
        lambda x: x,
        lambda x: replace(x, strict=True).with_decision("close", False),
        lambda x: wb.Config.from_json(x.to_json()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: Choices.of(x).config,
    )
    for copy in copies:
        assert "segment_limit" in not_searched(copy(pinned), False)
        assert "segment_limit" not in not_searched(copy(free), False)
    with pytest.raises(ValueError, match="pins it"):
        enqueued(Problem(chains, (1.0,), 0, pinned), {"segment_limit": 8})


@pytest.mark.parametrize("version", [1, 2, 3, None])
def test_the_earlier_formats_state_a_default_that_nobody_set(version):
    text = json.dumps({"segment_limit": 1000} | ({"version": version} if version else {}))
    assert wb.Config.from_json(text).sets_segment_limit == (version not in (1, 2))
    assert json.loads(wb.Config().to_json())["version"] == 1


@pytest.mark.parametrize(
    ("decisions", "is_needed"),
    [
        ({"mode@loop-0": "tape"}, True),
        ({"kernel_unroll": 4}, True),
        ({"use_pass@kernels": False}, True),
        ({"tile": 16, "use_pass@tiling": True, "vector_width": 128}, False),
    ],
)
def test_coarsening_stays_on_under_a_pin_that_needs_it(decisions, is_needed):
    config = wb.Config(decisions=decisions)
    assert ("coarsen" in not_searched(config, False)) == is_needed


@needs_kernels
def test_a_candidate_that_cancels_a_pin_is_not_timed():
    width = host().vector_bytes // 8
    config = wb.Config(decisions={"kernel_chunk": width})
    problem = Problem(chains, (noise(0, 6 * width),), 0, config)
    evaluate = confirm.started(problem).evaluator
    # The last leaves the site, but needs a longer chunk.
    others = {"coarsen": False}, {"kernel": False}, {"use_pass@kernels": False}
    for settings in (*others, {"kernel_lanes": "whole"}, {"kernel_vectors": 4}):
        trial = evaluate(Request(settings, {}, 1.0, {}, 2**30, 10))
        assert (trial.status, trial.speedup) == ("pinned", None), settings
        assert trial.message == "it would cancel the config's kernel_chunk"
    assert evaluate(Request({"kernel_unroll": 1}, {}, 1.0, {}, 2**30, 10)).status == "ok"


def test_a_pinned_tile_does_not_give_way_to_another():
    def f(x):
        return jnp.sum(jnp.tanh(x[:, None] - x[:200]))

    free = Problem(f, (noise(0, 256),), None, wb.Config())
    sites = free.build({}).sites
    first, second = (key for key in sites if key.startswith("tile@"))
    problem = replace(free, base=wb.Config(decisions={second: sites[second].choices[1]}))
    assert outcome(problem, {first: sites[first].choices[1]}).status == "pinned"
