"""`explain` shows the code that runs, and how it came about."""

import json
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, config, noise

import workbench as wb
from workbench.gallery import EXAMPLES


@pytest.fixture(scope="module")
def bgd():
    with jax.enable_x64(True):
        f, args = EXAMPLES["bgd"].at("2000")
        return wb.explain(f, *args, config=config())


def run(explanation, *leaves):
    scope = dict(explanation.namespace)
    exec(explanation.code, scope)
    return jax.jit(scope["value_and_grad"])(*leaves)


def test_the_derivation_has_the_papers_steps_in_order(bgd):
    steps = {r["rule"]: r for r in bgd.trace["rewrites"]}
    assert [name for name in steps if name in ("hoist", "early-exit", "C6", "F5")] == [
        "hoist",
        "early-exit",
        "C6",
        "F5",
    ]
    assert steps["hoist"]["before"]["text"].endswith("= Σ[j](2*x*(x*w - y))")
    assert "Σ[j](2*x*x)*w" in steps["hoist"]["after"]["text"]
    assert "φL(0, w)" in steps["C6"]["before"]["text"]
    assert "Σ[i < n](a^i)*b, where a = 1 - rate*(Σ[j](2*x*x)/2000)" in steps["C6"]["after"]["text"]
    assert r"\sum_{i < n}" in steps["C6"]["after"]["latex"]


def test_the_text_has_every_section(bgd):
    text = str(bgd)
    assert text.startswith("bgd: 1 of 1 loop closed")
    for title in ("IR", "Loops", "Rewrites", "Segments", "Swell", "Decisions", "Generated code"):
        assert f"\n{title}\n{'=' * len(title)}\n" in text
    assert bgd.ir in text
    assert bgd.namespace == {}
    assert "w closed by C6" in text


def test_the_trace_is_versioned_json(bgd):
    trace = json.loads(bgd.to_json())
    assert trace == bgd.full_trace
    assert trace["version"] == 1
    assert [stage["pass"] for stage in trace["stages"]][:1] == ["capture"]
    assert {"hoist sums", "close", "segments"} <= {stage["pass"] for stage in trace["stages"]}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sweep
def test_the_gallery_and_its_generated_code_agree_with_jax(name):
    example = EXAMPLES[name]
    size = next(iter(example.sizes))
    (f, seen), (_, fresh) = example.at(size), example.at(size, seed=1)
    explanation = wb.explain(f, *seen, config=config())
    got = run(explanation, *jax.tree.leaves(fresh))
    assert_close(
        jax.tree.leaves(got),
        jax.tree.leaves(jax.jit(jax.value_and_grad(example.baseline(size)))(*fresh)),
    )


def test_opaque_parts_and_large_constants_are_in_the_namespace():
    table = noise(0, 5000)

    def f(x):
        return jnp.sum(jnp.sort(x * table) ** 3)

    explanation = wb.explain(f, 0.5)
    assert set(explanation.namespace) == {"const", "opaque_sort"}
    assert_close(run(explanation, 0.5), jax.value_and_grad(f)(0.5))


@pytest.mark.parametrize("size", [40, 100])
def test_programs_with_equal_data_keep_their_own_names_for_it(size):
    salaries = rainfall = np.linspace(1.0, 2.0, size)

    def first(p):
        return jnp.sum(jnp.sin(p * salaries))

    def second(p):
        return jnp.sum(jnp.cos(p * rainfall))

    def nameless(p):
        return jnp.sum(jnp.tanh(p * np.linspace(1.0, 2.0, size)))

    def names_in(explanation):
        text = json.dumps([explanation.trace["rewrites"], str(explanation.formula())])
        return {name for name in ("salaries", "rainfall") if name in text}

    explained = []
    for f, names in ((first, {"salaries"}), (second, {"rainfall"}), (nameless, set())):
        # The earlier ones stay alive, and their constants with them.
        explained.append(wb.explain(f, 0.5))
        assert names_in(explained[-1]) == names


def test_any_variable_name_is_safe_in_generated_code():
    def step(lax, np):
        jax = jnp.sin(lax)
        rt, state = jax * np["a-b"], jax + np["class"]
        segment_1, step = jnp.sort(jnp.stack([rt, state]))
        return segment_1 * step

    args = 0.3, {"a-b": 2.0, "class": 0.1}
    explanation = wb.explain(step, *args, config=config())
    assert_close(run(explanation, *jax.tree.leaves(args)), jax.value_and_grad(step)(*args))


def test_source_text_stays_text_in_html():
    def f(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: y * y, x)  # </pre><script>$1 & $2</script>

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

    tags, html = set(), wb.explain(f, 1.0)._repr_html_()
    Tags().feed(html)
    assert "script" not in tags
    assert {"pre", "table"} <= tags
    assert "&lt;script&gt;<span>$</span>1" in html


def test_a_decision_for_another_program_is_noted():
    trace = wb.explain(jnp.sin, 1.0, config=wb.Config(decisions={"close@loop-000000": True})).trace
    assert "no such decision" in trace["notes"][0]


def test_a_non_scalar_output_is_refused_as_in_jax():
    with pytest.raises(TypeError, match="only defined for scalar-output functions"):
        wb.explain(jnp.sin, np.ones(2))
