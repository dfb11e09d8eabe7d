"""Each view, in a real JupyterLab, on saved traces."""

import json
import re
import shutil
from functools import reduce
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import nbformat
import pytest
from lab import show
from playwright.sync_api import expect
from support import FIXTURES

import workbench as wb
from workbench.diagnostics.explanation import MIME_TYPE
from workbench.diagnostics.trace.details import xla_of

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("views")]

STORED = FIXTURES / "1" / "bgd.phitrace"
TRACE = json.loads(STORED.read_text("utf-8"))
MARKED = re.compile("phi-marked")


@pytest.fixture
def opened(lab):
    def open_file(name, text):
        (lab.folder / name).write_text(text, "utf-8")
        lab.command("docmanager:open", path=name)
        return lab.page.locator(".jp-MainAreaWidget:not(.lm-mod-hidden) .phi-viewer")

    yield open_file
    lab.command("application:close-all")


@pytest.fixture
def bgd(opened):
    return opened("bgd.phitrace", STORED.read_text("utf-8"))


def node(view, label):
    return view.locator(".phi-node text").get_by_text(label, exact=True).locator("..")


def test_a_trace_opens_from_the_file_browser(lab, opened):
    shutil.copy(STORED, lab.folder / "saved.phitrace")
    lab.command("filebrowser:refresh")
    lab.page.locator(".jp-DirListing-item", has_text="saved.phitrace").dblclick()
    expect(lab.page.locator(".phi-summary")).to_contain_text("bgd: 1 of 1 loop closed")


def test_the_overview_opens_first_and_says_why_a_loop_is_not_closed(opened):
    def f(rate, rows):
        def step(level, row):
            level = jnp.tanh(rate * level + row)
            jax.debug.print("{}", level)
            return level, None

        return jax.lax.fori_loop(0, 9, lambda _, y: y * y, jax.lax.scan(step, 0.0, rows)[0])

    viewer = opened("own.phitrace", json.dumps(wb.explain(f, 0.5, jnp.ones(70)).trace))
    expect(viewer.locator(".phi-verdict")).to_contain_text("2 loops, of which 2 are still")
    expect(viewer.locator(".phi-heat tr", has_text="jnp.tanh").first).to_contain_text(
        re.compile(r"≈\d\d%")
    )
    printing, squaring = (viewer.locator(".phi-loop").nth(k) for k in (0, 1))
    expect(printing).to_contain_text(
        re.compile(r"70 iterations.*has effects.*To try.*Return what is")
    )
    expect(printing).not_to_contain_text("It is compiled as one kernel")
    expect(squaring).to_contain_text("multiplies two parts of what depends on y")


def test_source_text_and_graph_mark_each_other(bgd):
    show(bgd, "IR")
    source = bgd.locator(".phi-source .phi-line", has_text="d = jnp.mean")
    line = bgd.locator(".phi-listing .phi-line", has_text="d*: f64 = div")
    line.hover()
    expect(source).to_have_class(MARKED)
    expect(node(bgd, "d = div")).to_have_class(MARKED)
    node(bgd, "w = φL").click()
    bgd.locator(".phi-summary").hover()
    expect(bgd.locator(".phi-listing .phi-marked")).to_contain_text("w*: f64 = φL(")
    expect(node(bgd, "w = φL")).to_have_class(re.compile("phi-is-phi.*phi-active"))
    expect(node(bgd, "x")).not_to_have_class(re.compile("phi-active"))
    source.hover()
    expect(line).to_have_class(MARKED)


def test_folding_searching_and_stages(bgd):
    show(bgd, "IR")
    bgd.locator(".phi-is-region text").click()
    # The stored trace is in the words of its release.
    expect(bgd.locator(".phi-is-folded")).to_contain_text("1000 trips")
    expect(node(bgd, "d = div")).to_have_count(0)
    expect(bgd.locator(".phi-listing")).to_contain_text("lines folded")
    bgd.get_by_placeholder("Search").fill("= div")
    expect(node(bgd, "d = div")).to_have_class(MARKED)
    bgd.get_by_placeholder("Search").press("Enter")
    expect(bgd.locator(".phi-hits")).to_have_text("2 of 2")
    bgd.get_by_label("Stage").select_option(label="after close")
    expect(bgd.locator(".phi-listing")).to_contain_text("scalar_power")


def test_pan_zoom_resize_and_export(lab, bgd):
    handle = show(bgd, "IR").get_by_role("separator").last
    width = bgd.locator(".phi-graph").bounding_box()["width"]
    handle.press("ArrowLeft")
    assert bgd.locator(".phi-graph").bounding_box()["width"] > width
    target, mouse = node(bgd, "d = div"), lab.page.mouse
    before, frame = target.bounding_box(), bgd.locator(".phi-graph").bounding_box()
    mouse.move(frame["x"] + 5, frame["y"] + 5)
    mouse.down()
    mouse.move(frame["x"] + 45, frame["y"] + 5)
    mouse.up()
    assert target.bounding_box()["x"] == pytest.approx(before["x"] + 40, abs=1)
    bgd.get_by_label("Zoom in").click()
    assert target.bounding_box()["width"] == pytest.approx(1.4 * before["width"], rel=0.05)
    bgd.get_by_text("Fit", exact=True).click()
    expect(node(bgd, "return")).to_be_in_viewport()
    with lab.page.expect_download() as download:
        bgd.get_by_text("SVG", exact=True).click()
    drawing = ElementTree.parse(download.value.path())
    assert "d = div" in [text.text for text in drawing.iterfind(".//{*}text")]
    assert all(box.get("fill").startswith("rgb(") for box in drawing.iterfind(".//{*}rect"))


def test_the_pipeline_goes_down_to_the_fusions(bgd):
    view = show(bgd, "Pipeline")
    view.get_by_role("button", name="close").click()
    expect(view.locator(".phi-added", has_text="scalar_power")).to_be_visible()
    expect(view.locator(".phi-removed").first).to_be_visible()
    expect(view.get_by_role("button", name="reroll")).to_have_count(0)
    view.get_by_role("checkbox").uncheck()
    view.get_by_role("button", name="reroll").click()
    expect(view).to_contain_text("It changed nothing")
    view.get_by_role("button", name="StableHLO").click()
    expect(view).to_contain_text("stablehlo.multiply")
    view.get_by_role("button", name="optimised HLO").click()
    called = TRACE["xla"]["fusions"][-1]["calls"]
    view.get_by_label("Fusion").select_option(called)
    expect(view.locator(".phi-marked").first).to_contain_text(f"%{called} ")
    expect(view.locator(".phi-marked").first).to_be_in_viewport()


def test_a_cuda_kernel_shows_its_threads_registers_and_spills(opened):
    def f(k):
        return jnp.sum(jax.lax.fori_loop(0, 40, lambda _, x: jnp.sin(k * x), k))

    trace = json.loads(wb.explain(f, jnp.ones(300)).to_json())
    launch = {"threads": 150, "block": 64, "registers": 40, "spill_stores": 8, "spill_loads": 16}
    trace["kernels"][0] |= {"processor": "NVIDIA H100", "launch": launch}
    view = show(opened("card.phitrace", json.dumps(trace)), "Kernels")
    expect(view).to_contain_text("a thread has 40 registers, and its code has 8 B of spill stores")
    expect(view).to_contain_text("A batch of 300 runs on 150 threads, in 3 blocks of 64.")
    expect(view).to_contain_text("up to 2 members in turn")


def test_long_hlo_is_whole_and_a_tab_keeps_its_place(opened):
    hlo = "\n".join(f"  %add.{k} = f64[] add(%x, %y)" for k in range(9000))
    viewer = opened("long.phitrace", json.dumps(TRACE | {"xla": xla_of("", hlo)}))
    view = show(viewer, "Pipeline")
    view.get_by_role("button", name="optimised HLO").click()
    view.get_by_placeholder("Search").fill("add.8765")
    expect(view.locator(".phi-marked .phi-token-type")).to_be_in_viewport()
    show(viewer, "Swell")
    expect(show(viewer, "Pipeline").locator(".phi-marked", has_text="add.8765")).to_be_in_viewport()


def test_stepping_through_the_derivation(lab, bgd):
    view = show(bgd, "Phi-calculus")
    lab.page.keyboard.press("ArrowRight")
    expect(view.locator(".phi-hits")).to_contain_text("2 of")
    view.get_by_label("algebra").check()
    at = [rewrite["rule"] for rewrite in TRACE["rewrites"]].index("C6")
    for _ in range(at - 1):
        lab.page.keyboard.press("ArrowRight")
    expect(view.locator("h4").first).to_have_text("C6: affine loop")
    expect(view.locator(".phi-statement")).to_have_text(TRACE["rules"]["C6"]["statement"])
    expect(view.locator(".phi-after .phi-changed .phi-kept").first).to_be_visible()
    view.get_by_role("button", name="Copy as LaTeX").click()
    assert lab.clipboard().endswith(TRACE["rewrites"][at]["after"]["latex"])
    lab.page.keyboard.press("Home")
    defined = []
    for number, rewrite in enumerate(TRACE["rewrites"], 1):
        expect(view.locator(".phi-hits")).to_have_text(f"{number} of {len(TRACE['rewrites'])}")
        formulas = sum(rewrite[side]["latex"] is not None for side in ("before", "after"))
        expect(view.locator(".phi-formula .katex")).to_have_count(formulas)
        defined += view.locator(".phi-notation > div").all_text_contents()
        lab.page.keyboard.press("ArrowDown")
    assert sum("at the start of an iteration" in x for x in defined) == 1


def test_segments_and_swell(bgd):
    view, segments = show(bgd, "Segments"), TRACE["segments"]
    expect(view.locator(".phi-boundary")).to_contain_text([x["boundary"] for x in segments])
    trees = [
        f"derivative has a tree of {x['swell']['derivative_after']['tree']} " for x in segments
    ]
    expect(view.locator(".phi-sizes")).to_contain_text(trees)
    view.locator(".phi-card").last.hover()
    expect(view.locator(".phi-node.phi-marked.phi-colour-1")).to_have_count(
        segments[1]["operations"]
    )
    expect(view.locator(".phi-source .phi-marked.phi-colour-1").first).to_contain_text(
        "e = jnp.sum"
    )
    by_segment, by_limit, by_rewrite = (
        show(bgd, "Swell").locator(".phi-figure").nth(k) for k in range(3)
    )
    expect(by_segment.locator(".point")).to_have_count(4 * len(segments))
    expect(by_limit.locator(".scatterlayer .point")).to_have_count(4 * len(TRACE["limits"]))
    expect(by_rewrite.locator(".point").first).to_be_attached()
    for when in ("before", "after"):
        bgd.get_by_label("When").select_option(when)
        sizes = [x["swell"][f"derivative_{when}"]["tree"] for x in segments]
        script = "([plot, y]) => String(plot.data[2].y) === String(y)"
        bgd.page.wait_for_function(script, arg=[by_segment.element_handle(), sizes])


def test_a_large_program_opens_folded(opened):
    def f(x):
        x = jax.lax.fori_loop(0, 50, lambda _, y: jnp.sin(y), x)
        return reduce(lambda y, k: jnp.tanh(y) + k, range(400), x)

    config = wb.Config(decisions={"reroll": False}, symbolic_budget=0)
    viewer = opened("large.phitrace", json.dumps(wb.explain(f, 1.0, config=config).trace))
    expect(viewer.locator(".phi-notes").first).to_contain_text("past the budget")
    expect(show(viewer, "IR").locator(".phi-is-folded")).to_have_count(17)
    expect(viewer.locator(".phi-node", has_text="%").first).to_be_attached()
    for _ in range(13):
        viewer.get_by_label("Unfold").first.click()
    expect(viewer.locator(".phi-graph")).to_contain_text("up to 600 are drawn")
    expect(show(viewer, "Phi-calculus").locator(".phi-declined")).to_contain_text("close, line")
    expect(show(viewer, "Swell")).to_contain_text("This trace leaves out")


def test_what_is_in_a_trace_stays_text(lab, opened):
    markup = '<img src=x id="injected"><a href="x" id="injected">\\" ]; $x$'

    def spoiled(x, key=None):
        if isinstance(x, dict):
            return {name: spoiled(own, name) for name, own in x.items()}
        if key == "marked":
            return r"\href{x}{a}\htmlId{injected}{b}"
        if isinstance(x, list):
            return list(map(spoiled, x))
        return x + markup if isinstance(x, str) and key != "format" else x

    viewer = opened("hostile.phitrace", json.dumps(spoiled(TRACE)))
    expect(viewer.locator(".phi-summary")).to_contain_text(markup)
    drawn = {
        "Overview": ".phi-loop",
        "IR": ".phi-node",
        "Pipeline": ".phi-added",
        "Phi-calculus": ".katex",
    }
    for name, mark in (drawn | {"Segments": ".phi-node", "Swell": ".point"}).items():
        expect(show(viewer, name).locator(mark).first).to_be_attached()
        expect(viewer.locator("#injected, img, a[href]")).to_have_count(0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(TRACE)[:999], "not valid JSON"),
        ("[1]", "not a trace of phi-workbench"),
        (json.dumps(TRACE | {"version": 99}), "format version 99"),
        (json.dumps(TRACE | {"segments": [{}]}), "damaged at segments.0.label"),
    ],
    ids=["cut", "other", "newer", "damaged"],
)
def test_a_broken_trace_gets_a_message(text, message, opened):
    expect(opened(f"{len(text)}.phitrace", text).get_by_role("alert")).to_contain_text(message)


def test_explain_shows_in_a_saved_notebook_with_no_kernel_and_in_the_dark(lab):
    explanation = wb.explain(lambda x: jnp.sin(x) ** 2, 1.0)
    bundle = explanation._repr_mimebundle_() | {"text/html": explanation._repr_html_()}
    bare = {"text/html": bundle["text/html"], MIME_TYPE + ".unknown": "{}"}
    outputs = [nbformat.v4.new_output("display_data", data) for data in (bundle, bare)]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    nbformat.write(notebook, lab.folder / "saved.ipynb")
    lab.command(
        "docmanager:open",
        path="saved.ipynb",
        kernelPreference={"shouldStart": False, "canStart": False},
    )
    label = node(show(lab.notebook, "IR"), "return").locator("text")
    expect(label).to_have_css("fill", re.compile(r"rgba?\(0, 0, 0"))
    expect(lab.notebook.locator(".phi-explanation")).to_contain_text("Segments")
    assert lab.page.evaluate("[...jupyterapp.serviceManager.sessions.running()].length") == 0
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(label).to_have_css("fill", re.compile(r"rgba?\(255, 255, 255"))
    lab.command("apputils:change-theme", theme="JupyterLab Light")
    expect(label).to_have_css("fill", re.compile(r"rgba?\(0, 0, 0"))
    lab.discard()
