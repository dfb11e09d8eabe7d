"""What was written against a release keeps working. `test_documents` runs its examples."""

import importlib
import inspect
import json
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import pytest
from support import FIXTURES, assert_close, repeat

import workbench as wb
from workbench import grad
from workbench.api.subject import Subject
from workbench.compiler.passes.order import BUILT_IN
from workbench.diagnostics.explanation import explained
from workbench.formats.trace import packed, unpacked
from workbench.gallery import EXAMPLES

FIRST = FIXTURES / "1"
NAMES = json.loads((FIRST / "names.json").read_bytes())
#: The changelog gives the upgrade step for each.
RETIRED = {"keep_sines", "neighbours", "one_kernel", "share_neighbours", "sines"}
#: What the release decided on some gallery programs. Its sites depended on JAX's jaxprs.
SITES = json.loads((FIRST / "sites.json").read_bytes()).get(jax.__version__, {})


@pytest.mark.parametrize("module", NAMES["exports"])
def test_exports_take_the_same_arguments(module):
    for name, released in NAMES["exports"][module].items():
        export = getattr(importlib.import_module(module), name)
        # A pass is handed its context, and does not make one.
        if released and name != "Context":
            today = inspect.signature(export).parameters
            released = [x for x in released if x not in RETIRED]
            assert today.keys() >= set(released), name
            by_position = [x for x in released if today[x].kind != inspect.Parameter.KEYWORD_ONLY]
            assert list(today)[: len(by_position)] == by_position, name


def test_decisions_and_passes_keep_their_names():
    for name, choices in NAMES["decisions"].items():
        assert name in RETIRED or set(choices) <= set(BUILT_IN.decisions[name].choices), name
    assert set(NAMES["passes"]) - RETIRED <= {each.name for each in BUILT_IN.declared}


def test_a_pass_can_follow_each_that_it_could():
    ran = []
    # The changelog gives the upgrade step for these.
    places = sorted(set(NAMES["after"]) - {"kernels", *RETIRED})
    for after in places:
        added = wb.extend.Pass(f"after {after}", "", lambda *_, name=after: ran.append(name))
        wb.extend.register(added, after=after)
    wb.explain(lambda x: repeat(3, jnp.sin, x), 1.0)
    assert sorted(ran) == places


@pytest.mark.parametrize("name", SITES)
@pytest.mark.sweep
def test_a_stored_config_finds_its_program_and_its_sites(name):
    stored = SITES[name]
    f, args = EXAMPLES[name].at(stored["size"])
    retired = [key for key in stored["decisions"] if key.partition("@")[0] in RETIRED]
    with pytest.warns(wb.ConfigWarning, match=retired[0]) if retired else nullcontext():
        config = wb.Config(strict=True, decisions=stored["decisions"], program=stored["program"])
    trace = explained(Subject(f, args, 0), config, every_site=True, include_data=True).trace
    found = {decision["set_by"] for decision in trace["decisions"]}
    lost = [key for key in stored["decisions"] if key not in found]
    # A no needs no site, and a part of the generated code may be gone: these two have a new check.
    is_checked = name in ("bgd", "ridge")
    parts = ("fuse", "unroll", *["symbolic", "dot_form"] * is_checked)
    assert all(stored["decisions"][x] is False or x.startswith(parts) for x in lost)
    assert len(lost) <= (len(stored["decisions"]) // 3 if is_checked else 2)
    assert len(trace["notes"]) == len(lost) - len(retired)
    assert_close(
        wb.grad(f, config=config)(*args), jax.grad(EXAMPLES[name].baseline(stored["size"]))(*args)
    )


def test_logged_code_imports_our_names_from_their_public_modules():
    setup = [
        "from workbench.api.transforms import grad",
        "from workbench.ir.builder import rewritten",
        "from workbench.driver.passes import Pass",
        "from workbench.gallery.paper import bgd",
    ]
    scope = {}
    exec("\n".join(unpacked(packed({"call": {"setup": setup}}))["call"]["setup"]), scope)
    found = [scope[name] for name in ("grad", "rewritten", "Pass", "bgd")]
    assert found == [wb.grad, wb.extend.rewritten, wb.extend.Pass, EXAMPLES["bgd"].function]


def test_new_logs_name_only_public_modules():
    def derivative(x):
        return grad(jnp.sin)(x)

    rows = wb.compare(derivative, 1.0, log=None)
    assert "from workbench import grad" in unpacked(rows.trace.dropna().iloc[0])["call"]["setup"]
