"""The choices that turn a region into a kernel. None changes what it computes, but for rounding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    #: The elements in one of the machine's vectors, and how many such registers it has.
    width: int
    registers: int
    #: An array of up to this many vectors is held in registers, and its operations are unrolled.
    unrolled: int
    #: Whether large loop nests, and the chunks of a batch, are shared among threads.
    is_threaded: bool
    #: On a GPU, the threads in a block. The code is then that of one thread, and has no vectors.
    block: int | None = None


@dataclass(frozen=True)
class Chunking:
    """How a batch is cut up."""

    members: int
    #: The members in one vector, which may be several of the machine's; or 0, for rows in lanes.
    lanes: int
    is_threaded: bool
    #: The chunks that one thread runs in a row, adding up their sums across the batch as it goes.
    run: int = 1
