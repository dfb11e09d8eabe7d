"""The compiler options that may be tuned, on each back end.

This is an allow-list: some others give wrong answers in silence, or end the process. XLA's options
come and go, so each is tried on a tiny program before it is offered.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import jax

from workbench import compat
from workbench.compiler.rewrite import Choice, Context, Decision

Options = dict[str, Any]

_DISABLED = "xla_disable_hlo_passes"
SITE = "program"
#: What a GPU launches as a graph unasked.
_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"


class Flag(NamedTuple):
    decision: Decision[Any]
    backend: str
    #: What each choice but the default sets.
    settings: Mapping[Choice, Options]
    #: A function of a matrix whose HLO it changes, unless XLA takes the option and ignores it.
    witness: Callable[[Any], Any] | None = None


FLAGS: list[Flag] = []


def _flag(
    name: str,
    backend: str,
    help: str,
    settings: Mapping[Any, Options],
    prior: float = 1,
    witness: Callable[[Any], Any] | None = None,
) -> None:
    decision: Decision[Any] = Decision(name, SITE, ("default", *settings), help, "codegen", prior)
    FLAGS.append(Flag(decision, backend, settings, witness))


def _option(name: str, backend: str, help: str, option: str, *values: Any, **more: Any) -> None:
    _flag(name, backend, help, {value: {option: value} for value in values}, **more)


def _updating_rows(x: Any) -> Any:
    def step(k: Any, state: Any) -> Any:
        rows, last = state
        return rows.at[k].set(rows[k - 1] + last[0]), jax.lax.tanh(last @ x) + rows[k]

    return jax.lax.fori_loop(0, 8, step, (x, x))


def _library(*kinds: str) -> Options:
    listed = ",".join(f"LIBRARY_FUSION_TYPE_{kind}" for kind in kinds)
    return {"xla_cpu_experimental_ynn_fusion_type": listed}


_flag(
    "library_fusions",
    "cpu",
    "Which operations go to the YNNPACK library, or products to oneDNN.",
    {
        "none": _library(),
        "products": _library("INDIVIDUAL_DOT", "INDIVIDUAL_CONVOLUTION"),
        "onednn": _library("REDUCE") | {"xla_cpu_experimental_onednn_custom_call": True},
        "all": _library("DOT", "REDUCE", "ELTWISE", "INDIVIDUAL_CONVOLUTION"),
    },
    prior=8,
)
_flag(
    "disabled_pass",
    "cpu",
    "One of XLA's passes to leave out.",
    {
        name: {_DISABLED: name}
        for name in (
            "cpu-parallel-task-assigner",
            "algsimp",
            "transpose-folding",
            "small-while-loop-hoisting",
        )
    },
)
_option(
    "vector_width",
    "cpu",
    "The width of vectors, in bits.",
    "xla_cpu_prefer_vector_width",
    128,
    512,
    prior=2,
)
_flag(
    "scheduler",
    "cpu",
    "Order the kernels for memory, not for running side by side.",
    {"memory": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}},
    prior=2,
)
_option(
    "threaded_products",
    "cpu",
    "Share a product among threads. Without that, a small one is compiled inline.",
    "xla_cpu_multi_thread_eigen",
    False,
    prior=3,
    witness=lambda x: jax.numpy.tile(x, (1, 4)) @ jax.numpy.tile(x, (4, 16)),
)
_option(
    "copy_analysis",
    "cpu",
    "Work harder to remove copies.",
    "xla_cpu_copy_insertion_use_region_analysis",
    True,
    witness=_updating_rows,
)
_option(
    "llvm_level",
    "cpu",
    "LLVM's optimisation level.",
    "xla_backend_optimization_level",
    1,
    prior=0.3,
)
_option(
    "fusion_emitters", "cpu", "Use the newer kernel emitters.", "xla_cpu_use_fusion_emitters", False
)
_flag(
    "fast_math",
    "cpu",
    "Let LLVM reorder arithmetic and assume that it is finite.",
    {True: {"xla_cpu_enable_fast_math": True, "xla_cpu_enable_fast_min_max": True}},
    prior=4,
)

_option("gpu_autotune_level", "gpu", "How hard XLA tunes products.", "xla_gpu_autotune_level", 0)
_option(
    "triton_gemm", "gpu", "Fuse products with Triton.", "xla_gpu_enable_triton_gemm", False, prior=2
)
_option(
    "cublas_fallback", "gpu", "Let cuBLAS compete with Triton.", "xla_gpu_cublas_fallback", False
)
_option(
    "exhaustive_tiling",
    "gpu",
    "Try every tiling of a product.",
    "xla_gpu_exhaustive_tiling_search",
    True,
    prior=0.3,
)
_flag(
    "command_buffers",
    "gpu",
    "Which kernels are launched together as a graph.",
    {
        "none": {"xla_gpu_enable_command_buffer": ""},
        "loops": {"xla_gpu_enable_command_buffer": _COMMANDS + ",CONDITIONAL,WHILE"},
    },
    prior=4,
)

_option(
    "vmem_limit",
    "tpu",
    "Fast memory for one fusion, in KiB.",
    "xla_tpu_scoped_vmem_limit_kib",
    32768,
    65536,
)
_option(
    "latency_hiding",
    "tpu",
    "Overlap transfers with work.",
    "xla_tpu_enable_latency_hiding_scheduler",
    True,
    False,
)


@cache
def _works(
    backend: str, options: tuple[tuple[str, Any], ...], witness: Callable[[Any], Any] | None
) -> bool:
    """`backend` is the default one. It is an argument for the cache's sake."""
    with compat.outside_any_trace():
        lowered = jax.jit(witness or (lambda x: x)).lower(jax.ShapeDtypeStruct((8, 8), "float32"))
        try:
            compiled = lowered.compile(compiler_options=dict(options))
        except Exception:
            return False
        return witness is None or compiled.as_text() != lowered.compile().as_text()


def usable(flag: Flag, backend: str) -> list[Choice]:
    """The choices, other than the default, that this XLA acts on."""
    settings = flag.settings.items() if flag.backend == backend else ()
    return [choice for choice, own in settings if _works(backend, tuple(own.items()), flag.witness)]


def compiler_options(
    context: Context, *, offers: bool = False, has_barriers: bool = False
) -> Options:
    """The options that the config asks for. If it `offers`, all that it could are recorded."""
    options: Options = {}
    for flag in FLAGS:
        if not offers and context.settings.choice(flag.decision.name, SITE) is None:
            continue
        choices = usable(flag, context.backend)
        choice = context.decide(flag.decision, SITE, "default", choices=["default", *choices])
        if choice in choices:
            options |= flag.settings[choice]
        elif choice != "default":
            context.listener.noted(f"this XLA does not take {flag.decision.name} = {choice!r}")
    if has_barriers and not context.target.facts["keeps_barriers"]:
        options[_DISABLED] = ",".join(
            filter(None, [options.get(_DISABLED), "cse_barrier_expander"])
        )
    return options
