"""A real JupyterLab under a base URL, and a page of it in Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect, sync_playwright

LAPTOP = {"width": 1366, "height": 768}
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


def chromium_path():
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    quiet = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        # Parallel coordinates need WebGL, which a machine with no GPU has only in software.
        yield playwright.chromium.launch(
            executable_path=chromium_path(), args=[*quiet, "--enable-unsafe-swiftshader"]
        )


@contextmanager
def server(folder):
    """Its address and token. It has settings of its own, and none of the user's."""
    own, token = folder / ".jupyter", secrets.token_hex()
    own.mkdir()
    names = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR IPYTHONDIR".split()
    env = os.environ | {name: str(own) for name in names} | {"JUPYTER_TOKEN": token}
    flags = "--no-browser --allow-root --ip=127.0.0.1 --port=0 --ServerApp.base_url=/some/base/"
    command = [sys.executable, "-m", "jupyterlab", *flags.split(), "--expose-app-in-browser"]
    with open(own / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        while not any(path.stat().st_size for path in own.glob("jpserver-*.json")):
            assert process.poll() is None, (own / "log").read_text()
            time.sleep(0.1)
        yield json.loads(next(own.glob("jpserver-*.json")).read_text())["url"], token
    finally:
        process.terminate()
        process.wait()


class Lab:
    """A page with a workspace of its own. It notes our errors, and requests to other hosts."""

    def __init__(self, browser, folder, address, token):
        self.folder, self.faults, self.server = folder, [], (address, token)
        permissions = ["clipboard-read", "clipboard-write"]
        self.page = page = browser.new_context(viewport=LAPTOP, permissions=permissions).new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda x: "/phi-workbench/" in x.stack and self.faults.append(x.stack))
        local = (address, "data:", "blob:")
        page.on("request", lambda x: x.url.startswith(local) or self.faults.append(x.url))
        page.goto(f"{address}lab/workspaces/{secrets.token_hex(4)}?token={token}")
        self.settle()

    def settle(self):
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **args):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})"
        self.evaluate(script, [name, args])

    def evaluate(self, function, argument=None):
        """Playwright's own would wait for ever, as on a dialog or a busy kernel."""
        late = f"new Promise((_, fail) => setTimeout(fail, {PATIENCE_MS}, 'no answer in time'))"
        return self.page.evaluate(f"(x) => Promise.race([({function})(x), {late}])", argument)

    def palette(self, label):
        """JupyterLab closes its palette if anything takes the focus, so it may be opened again."""
        item = self.page.locator(".lm-CommandPalette-item", has_text=label).first
        for _ in range(4):
            self.command("apputils:activate-command-palette")
            with suppress(PlaywrightTimeout):
                self.page.locator(".lm-CommandPalette-input").fill(label, timeout=PATIENCE_MS / 4)
                return item.click(timeout=PATIENCE_MS / 4)
        raise AssertionError(f"the palette does not offer {label!r}")

    @property
    def notebook(self):
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden)")

    def open(self, name, *cells):
        """A new notebook, with its kernel ready."""
        spec = {"kernelspec": {"name": "python3", "display_name": "Python"}}
        cells = list(map(nbformat.v4.new_code_cell, cells))
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=spec), self.folder / name)
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def run(self, code):
        """What `code` prints in the kernel of the first notebook that is in sight."""
        script = """async (code) => {
            const panels = [...jupyterapp.shell.widgets("main")];
            const { sessionContext } = panels.find((x) => x.sessionContext && x.isVisible);
            const future = sessionContext.session.kernel.requestExecute({ code });
            let text = "";
            future.onIOPub = ({ content }) => { text += content.text ?? content.evalue ?? ""; };
            await future.done;
            return text.trim();
        }"""
        return self.evaluate(script, code)

    def discard(self):
        """Close the current document, with no question about saving it."""
        self.page.evaluate("jupyterapp.shell.currentWidget.dispose()")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def close(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        self.page.context.close()


def show(scope, name):
    """Choose a view's tab, and return the view."""
    scope.get_by_role("tab", name=name, exact=True).click()
    return scope.get_by_role("tabpanel", name=name, exact=True)
