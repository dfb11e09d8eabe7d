"""PyTorch under `torch.compile`."""

from workbench import devices
from workbench.compiler.ir.nodes import Branch
from workbench.experiments.rivals.portable import Portable
from workbench.experiments.rivals.ways import Built, Way


def ways(program: Portable) -> list[Way]:
    """The NaN of an arm that is not taken gets into the derivative of a `where`."""
    has_branch = any(isinstance(op, Branch) for op in program.body.walk())
    return [Way({"selects": True}), *[Way({"selects": False}, is_fallback=True)] * has_branch]


def build(program: Portable, *, selects: bool) -> Built:
    import torch

    from workbench.experiments.rivals.torch_blocks import BlockWriter

    # The compiler decides for each of its loops whether that is worth threads.
    torch.set_num_threads(devices.cores())
    writer = BlockWriter(program, selects=selects)
    source, words = writer.source(), "under torch.compile"
    if lengths := sorted(set(writer.lengths)):
        unit = "iteration" + "s" * (lengths != [1])
        words += f", with its loops in blocks of {' or '.join(map(str, lengths))} {unit}"
    return writer.built(source, words, is_lazy=True)
