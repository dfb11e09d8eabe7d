"""`workbench lab`: the notebooks in a folder of the user's own, open in JupyterLab."""

import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path

from workbench.cli import output
from workbench.cli.targets import UsageError

_EXPORT_FILTER = "--HTMLExporter.filters=clean_html=workbench.ui.exporting.clean_html"
_TOUR = "notebooks/tour.ipynb"


def lab(options: Namespace) -> bool:
    """Copy the notebooks and data to a folder, keeping any file that is there, and open them."""
    folder: Path = options.folder
    missing = {name: file for name, file in _shipped() if not os.path.lexists(folder / name)}
    try:
        for name, file in missing.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    except OSError as error:
        raise UsageError(f"cannot copy the notebooks to {folder}: {error.strerror}") from None
    if options.json:
        output.print_json({"folder": str(folder), "copied": [name.as_posix() for name in missing]})
    else:
        print(f"copied {len(missing)} files to {folder}", flush=True)
    if options.copy_only:
        return True
    start = f"--LabApp.default_url=/lab/tree/{_TOUR}", f"--ServerApp.root_dir={folder.absolute()}"
    command = [sys.executable, "-m", "jupyterlab", *start, _EXPORT_FILTER, *options.jupyter]
    if os.name == "posix":
        # In place of this process, so that signals reach the server itself.
        os.execv(sys.executable, command)
    return subprocess.call(command) == 0


def _shipped() -> Iterator[tuple[Path, Path]]:
    """Each file's name in the folder, and where the installer put it."""
    for file in files("phi-workbench") or ():
        _, found, name = file.as_posix().partition("share/phi-workbench/")
        if found and file.suffix in (".ipynb", ".csv", ".md") and "checkpoint" not in name:
            yield Path(name), Path(file.locate())
