import gc
import os
import signal
import time
from collections import Counter
from pathlib import Path

import jax
import pytest

from workbench.compiler.passes import order
from workbench.diagnostics import timing

# The workers have the cores, so splitting a module to compile it in parallel only costs time.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
# The workers share a GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Some tests interrupt themselves, and a shell has a job in the background ignore that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test depends on a time, so a round of timing may be brief.
timing.interleaved.__kwdefaults__["sample_s"] = 0.001
# Tracing makes many small objects, and a tenth of the time would go on looking through them.
gc.set_threshold(100_000, 20, 20)

#: A Unix time. With it, the long cases of sweeps run last, and none starts later than that.
_SWEEPS_UNTIL = os.environ.get("WORKBENCH_SWEEPS_UNTIL")
_LONG_SWEEP = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a sweep's cases, every fourth is in `make test`, and the others are long."""
    counts = Counter()
    for item in sorted(items, key=lambda item: item.nodeid):
        if item.get_closest_marker("sweep"):
            if counts[item.function] % 4:
                item.add_marker("long")
                item.stash[_LONG_SWEEP] = True
            counts[item.function] += 1
    if _SWEEPS_UNTIL:
        # The other long tests come first, so that no worker ends alone on one.
        items.sort(
            key=lambda item: (_LONG_SWEEP in item.stash, not item.get_closest_marker("long"))
        )


def pytest_runtest_setup(item):
    if _SWEEPS_UNTIL and _LONG_SWEEP in item.stash and time.time() > float(_SWEEPS_UNTIL):
        pytest.skip("no time was left for this case of a sweep; `make test-long` runs them all")


@pytest.fixture(autouse=True)
def float64():
    """Tests run in float64, unless they ask for float32 with `jax.enable_x64(False)`."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def built_in_passes():
    yield
    order.install(order.BUILT_IN)


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    """Modules share executables, but each keeps memory mapped, and Linux allows 65,530 maps."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def rtol(request):
    with jax.enable_x64(request.param):
        yield 1e-11 if request.param else 5e-5


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """The default log is in the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    # A GPU host that runs only the compiler's tests need not have Playwright.
    from lab import chromium, chromium_path

    if chromium_path() is None:
        give_up = pytest.fail if os.environ.get("WORKBENCH_REQUIRE_BROWSER") else pytest.skip
        give_up("the browser tests need Chromium on the PATH, or its path in CHROMIUM")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A JupyterLab that a module's tests share."""
    from lab import Lab, server

    folder = tmp_path_factory.mktemp("lab")
    with server(folder) as (address, token):
        yield (opened := Lab(browser, folder, address, token))
        opened.close()
    assert not opened.faults, "\n".join(opened.faults)
