"""Compiling any JAX function to one kernel, under a schedule of the test's choosing."""

import ctypes
import mmap
import random
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax import lax

from workbench import compat
from workbench.compiler.backends.call import KernelCall
from workbench.compiler.backends.cpu import kernel as cpu_kernel
from workbench.compiler.backends.cpu.machine import host
from workbench.compiler.backends.kernel.chunks import chunked
from workbench.compiler.backends.kernel.decompose import decomposed, obstacle
from workbench.compiler.backends.kernel.ir import blocks_of
from workbench.compiler.backends.kernel.schedule import Chunking, Schedule
from workbench.compiler.backends.kernel.side_by_side import side_by_side
from workbench.compiler.frontend.jaxprs import capture_values
from workbench.compiler.ir.prune import pruned

USUAL = Schedule(width=8, registers=32, unrolled=16, is_threaded=True)


def reservoirs(p, shared, inflow):
    """A batch of loops, with parameters of each member's own and parameters that all share."""

    def one(p, inflow):
        def step(level, x):
            level = level + 0.1 * (x * shared[0] - p[0] * jnp.abs(level) ** (1 + shared[1] * p[1]))
            return level, jnp.tanh(level)

        return jnp.mean(lax.scan(step, 1.0, inflow)[1] ** 2)

    return jnp.sum(jax.vmap(one)(p, inflow))


def batch(members=37, length=50):
    rng = np.random.default_rng(members)
    shapes = (members, 2), (2,), (members, length)
    return tuple(jnp.asarray(rng.uniform(0.2, 0.9, shape)) for shape in shapes)


def random_schedule(seed):
    """With a function that cuts each batch at random."""
    rng = random.Random(seed)
    width = rng.choice([2, 4, 8, 16])
    schedule = Schedule(width, rng.choice([16, 32]), rng.choice([1, 2, 4, 16]), True)

    def cut(loop, batch):
        lanes = rng.choice([0, width, 2 * width])
        members = min(batch.size, rng.choice([lanes, 3 * lanes]) or rng.randint(1, 5))
        return Chunking(members, lanes, rng.random() < 0.7) if rng.random() < 0.85 else None

    return schedule, cut


def region_of(f, *args):
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    return pruned(capture_values(compat.expanded(closed), "cpu")), jax.tree.structure(shapes)


def call_of(region, schedule=USUAL, cut=lambda *_: None, machine=None, tiles=lambda x: x):
    assert not (found := [why[1] for op in region.ops if (why := obstacle(op))]), found
    body = side_by_side(tiles(chunked(decomposed(region), cut)), schedule.width)
    return KernelCall(region, lambda _: (body, schedule), None, machine or host())


def as_kernel(f, *args, **options):
    """f(*args), with nothing left to XLA."""
    region, structure = region_of(f, *args)
    results = jax.jit(call_of(region, **options))(*jax.tree.leaves(args))
    return jax.tree.unflatten(structure, results)


def assert_same(got, want, rtol=1e-10):
    """NaN and infinities are in the same places, and integers are equal."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype.kind in "fc":
            scale = np.abs(b[np.isfinite(b)]).max(initial=1e-3)
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * scale)
        else:
            np.testing.assert_array_equal(a, b)


def agrees(f, *args, rtol=1e-10, **options):
    """With JAX's 64-bit types on, and then off, as they are by default."""
    assert_same(as_kernel(f, *args, **options), jax.jit(f)(*args), rtol)
    with jax.enable_x64(False):
        args = jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x)) if is_wide(x) else x, args)
        assert_same(as_kernel(f, *args, **options), jax.jit(f)(*args), max(rtol, 1e-3))


def is_wide(x):
    return getattr(x, "dtype", None) in (np.float64, np.int64, np.uint64, np.complex128)


def _stored(block):
    total = 0
    for node in block.nodes:
        total += node.args[1].lanes if node.op == "store" else 0
        for inner in blocks_of(node):
            total += _stored(inner) * (inner.params[0].attribute if inner.params else 1)
    return total


def stored_by(f, *args):
    """How many elements one call writes. All its loops must be in kernels, and of known length."""
    with mock.patch.object(cpu_kernel, "render", wraps=cpu_kernel.render) as render:
        assert "stablehlo.while" not in jax.jit(f).lower(*args).as_text()
    return sum(_stored(call.args[0]) for call in render.call_args_list)


def _beside_a_guard(data, at_end):
    """A copy of an array that touches a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    size = data.nbytes + -data.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    first = page + (size - data.nbytes) * at_end
    placed = memory[first : first + data.nbytes].view(data.dtype).reshape(data.shape)
    placed[...] = data
    return placed


def between_guards(kernel, args, at_end):
    """Run a kernel on one thread, with no XLA. Results and scratch memory start as NaN."""
    entry = """
    define void @team_fork(ptr %team, ptr %task, ptr %frame, i64 %count, i64 %tasks) {
      call void %task(ptr %frame, i64 0, i64 0, i64 %count)
      ret void
    }
    define void @run(ptr %buffers) {
      call void @kernel(ptr %buffers, ptr null)
      ret void
    }"""
    code = host().object_code(kernel.source.partition("declare void @team_fork")[0] + entry)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol("run").link(
        jit := llvm.create_lljit_compiler(use_jit_link=True), "kernel"
    )
    outputs = [
        np.full(x.nbytes, 255, np.uint8).view(x.dtype).reshape(x.shape) for x in kernel.results
    ]
    given = [*args, *(x.const for x in kernel.constants)]
    scratch = np.full(kernel.scratch_bytes, 255, np.uint8)
    arrays = [_beside_a_guard(np.asarray(x), at_end) for x in (*given, *outputs, scratch)]
    pointers = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["run"])(pointers)
    library.close()
    jit.close()
    for before, after in zip(given, arrays, strict=False):
        np.testing.assert_array_equal(before, after, "the kernel wrote to an operand")
    return [x.copy() for x in arrays[len(given) : -1]]
