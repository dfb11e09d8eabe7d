import jax
import pytest

# Most of the tests' time is LLVM's. XLA's own passes, which can change a result, still run.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def float64():
    """Tests run in float64, unless they ask for float32 with `jax.enable_x64(False)`."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    """Each executable keeps memory mapped, and a process may have only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def rtol(request):
    with jax.enable_x64(request.param):
        yield 1e-11 if request.param else 5e-5
