"""`workbench doctor`: what is installed, and what it can use."""

import json
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from workbench import devices
from workbench.cli import output
from workbench.compiler.cost import target
from workbench.compiler.passes.codegen.options import FLAGS, usable
from workbench.experiments import machine

_EXTENSION = "phi-workbench"
_PACKAGES = "llvmlite numpy sympy pandas plotly jupyterlab ipywidgets anywidget distributed".split()


def doctor(options: Namespace) -> bool:
    """Show the versions, the devices, the cost model's target, XLA's options, and the extension."""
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


def _kernels() -> dict[str, Any]:
    if (own := target.current().machine) is None or own.obstacle:
        return {"made for": own.obstacle if own else "none, on this device"}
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
