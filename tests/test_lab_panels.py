"""The panels and the launcher. They get a JupyterLab of their own, whose kernel is restarted."""

import pytest
from playwright.sync_api import expect
from test_lab_controls import CELL, press

pytestmark = pytest.mark.browser


def test_panels_follow_the_notebook_through_a_reload_and_a_restart(lab):
    lab.open("own.ipynb", CELL)
    lab.command("notebook:run-all-cells")
    expect(lab.notebook.locator(".phi-summary")).to_be_visible()
    page, panel = lab.page, lab.page.locator(".phi-panel")
    lab.palette("Show the Segments Panel")
    press(panel.locator(".phi-card"), "Split")
    expect(panel.locator(".phi-card")).to_have_count(2)
    lab.command("docmanager:open", path="own.ipynb")
    lab.command("docmanager:save")

    lab.command("launcher:create")
    page.locator(".jp-LauncherCard:visible", has_text="Workbench").click()
    expect(lab.notebook.locator(".phi-node").first).to_be_attached()
    expect(panel.locator(".phi-summary")).to_contain_text("bgd: 1 of 1 loop closed")
    lab.command("docmanager:open", path="own.ipynb")
    expect(panel.locator(".phi-summary")).to_contain_text("f: 1 of 1 loop closed")

    with page.expect_response(lambda x: "/api/workspaces/" in x.url and x.request.method == "PUT"):
        lab.command("application:toggle-left-area")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    lab.settle()
    expect(panel.locator(".phi-card")).to_have_count(2)

    lab.command("docmanager:open", path="own.ipynb")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel.get_by_role("alert")).to_contain_text("The kernel was restarted")
    expect(panel.get_by_role("button", name="Split")).to_have_count(0)
