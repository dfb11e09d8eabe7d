"""The `workbench` command."""

import io
import shlex
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from workbench import devices
from workbench.cli.parser import parser
from workbench.cli.targets import UsageError
from workbench.compiler.frontend.python import ConversionError
from workbench.config import ConfigMismatch
from workbench.experiments.log import LogError
from workbench.experiments.programs import ProgramError, imported
from workbench.experiments.runs import labelled
from workbench.tuning.store import StoreError

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, output that goes to a file would be in a code page that has no φ.
        sys.stdout.reconfigure(encoding="utf-8")
    options = parser().parse_args(words)
    # The self-test's own process takes the device, and a TPU serves only one.
    device = options.device if options.self_test is None else None
    try:
        with devices.using(device), labelled(command=shlex.join(["workbench", *words])):
            for path in options.rules:
                imported(path)
            return 0 if options.run(options) else _FAILED
    except (
        UsageError,
        ProgramError,
        ConfigMismatch,
        StoreError,
        LogError,
        devices.DeviceError,
    ) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return _MISUSED
    except ConversionError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        sys.stdout = None  # The reader has gone, and Python must not try to flush to it at exit.
        return 0
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if frames[-1].filename.startswith(_PACKAGE):
            raise
        # The fault is in the user's program, so only its own lines are shown.
        own = [x for x in frames if not x.filename.startswith((_PACKAGE, *_LIBRARIES))]
        sys.stderr.writelines(traceback.format_list(x for x in own if x.filename.endswith(".py")))
        print(f"workbench: {type(error).__name__}: {error}", file=sys.stderr)
        return _FAILED
