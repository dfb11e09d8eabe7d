"""`workbench doctor`: what is installed, and what it can use."""

import json
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from workbench import devices
from workbench.cli import output
from workbench.cli.targets import UsageError
from workbench.compiler.backends.cuda import toolkit
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.cost import target
from workbench.compiler.passes.codegen.options import FLAGS, usable
from workbench.diagnostics.tables import Row
from workbench.experiments import machine, self_test
from workbench.experiments.columns import frame
from workbench.experiments.log import Writer
from workbench.experiments.programs import example_named
from workbench.gallery import EXAMPLES

_EXTENSION = "phi-workbench"
_PACKAGES = "llvmlite numpy sympy pandas plotly jupyterlab ipywidgets anywidget distributed".split()


def doctor(options: Namespace) -> bool:
    """Show the versions, the devices, the cost model's target, XLA's options, and the extension."""
    if options.self_test is not None:
        return _self_test(options)
    backend = devices.backend()
    found: dict[str, dict[str, Any]] = {
        "versions": machine.versions() | {name: _version(name) for name in _PACKAGES},
        "devices": {name: device.device_kind for name, device in devices.present().items()},
        "machine": {"host": machine.host(), "device in use": devices.name_of(devices.current())},
        "kernels": _kernels(),
        "target": target.current().described(),
        "xla_options": {
            flag.decision.name: usable(flag, backend) for flag in FLAGS if flag.backend == backend
        },
        "extension": _extension(),
    }
    if options.json:
        output.print_json(found)
        return True
    for section, items in found.items():
        print(section.replace("xla_", "XLA "))
        for name, value in items.items():
            print(f"  {name:<20}{_text(value)}")
    return True


def _self_test(options: Namespace) -> bool:
    if options.members < 0:
        raise UsageError(f"--members must not be negative, and is {options.members}")
    output.check_writable(options.log)
    names = [example_named(name).name for name in options.self_test or EXAMPLES]
    checks, rows = self_test.checks(names, options.members), list[Row]()
    found = self_test.self_test(checks, options.device, Writer(options.log), tuple(options.tag))
    for k, (check, own) in enumerate(zip(checks, found, strict=True), 1):
        status = next((row["status"] for row in own if row["status"] != "ok"), "ok")
        output.say(f"{k} of {len(checks)}: {check.program} {check.label}: {status}")
        rows += own
    output.show(options, table := frame(rows), self_test.summary(table))
    output.say(f"wrote {options.log}")
    return bool((table.status == "ok").all())


def _kernels() -> dict[str, Any]:
    if (own := target.current().machine) is None or own.obstacle:
        return {"made for": own.obstacle if own else "none, on this device"}
    if isinstance(own, Card):
        return {
            "made for": f"{own.name}, where a config or the tuner asks for them",
            "capability": f"{own.capability / 10:.1f}",
            "libdevice": str(toolkit.libdevice()),
            "ptxas": str(toolkit.ptxas() or ""),
        }
    return {"made for": own.cpu, "vector bits": 8 * own.vector_bytes, "threads": devices.cores()}


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value / target.NANOSECOND:g} ns"
    text = ", ".join(map(str, value)) if isinstance(value, list) else value
    return "not available" if text in (None, "") else str(text)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _extension() -> dict[str, str]:
    try:
        from jupyter_core.paths import jupyter_path
        from jupyterlab_server.config import get_page_config
    except ImportError:
        return {"state": "JupyterLab is not installed"}
    folders = jupyter_path("labextensions")
    manifests = (Path(folder, _EXTENSION, "package.json") for folder in folders)
    if (manifest := next(filter(Path.is_file, manifests), None)) is None:
        return {"state": "missing: install phi-workbench again, into JupyterLab's environment"}
    built, state = json.loads(manifest.read_text("utf-8"))["version"], "enabled"
    if built != machine.versions()["workbench"]:
        state = f"it is from release {built}: install phi-workbench again"
    if _EXTENSION in get_page_config(folders)["disabledExtensions"]:
        state = f"disabled: run jupyter labextension enable {_EXTENSION}"
    return {"state": state, "version": built, "folder": str(manifest.parent)}
