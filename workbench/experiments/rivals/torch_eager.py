"""PyTorch with no compiler: it overloads operators, and records a tape as it runs."""

from workbench import devices
from workbench.experiments.rivals.portable import Portable
from workbench.experiments.rivals.ways import Built, Way

#: PyTorch spreads no operation on fewer elements than this over threads.
_FEWEST_SHARED = 2048


def ways(program: Portable) -> list[Way]:
    largest = max(
        (x.size for op in program.body.walk() if not op.regions for x in op.results), default=0
    )
    counts = [1, devices.cores()] if largest >= _FEWEST_SHARED else [1]
    return [Way({"threads": count}) for count in dict.fromkeys(counts)]


def build(program: Portable, threads: int) -> Built:
    import torch

    from workbench.experiments.rivals.torch_source import Writer

    torch.set_num_threads(threads)
    writer = Writer(program)
    return writer.built(writer.function("program", writer.body), "eagerly")
