"""Where each value of the tensor IR is held, while a kernel is being built."""

from collections.abc import Callable

import numpy as np

from workbench.compiler.backends.kernel.indices import Position
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.layout import Layout, natural
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.kernel.views import Buffer, Mapped, Registers, View, ViewBuilder
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.nodes import Value

#: Larger constants are operands of the kernel, and not part of its code.
_LARGEST_LITERAL = 256


def is_literal(x: Value) -> bool:
    return foldable(x) and (x.size <= _LARGEST_LITERAL or uniform(x) is not None)


class Arrays:
    def __init__(self, b: ViewBuilder, schedule: Schedule) -> None:
        self.b, self.schedule = b, schedule
        self.views: dict[Value, View] = {}
        #: Those that are not `natural`: of the values whose batch axis is in the lanes.
        self.layouts: dict[Value, Layout] = {}
        #: The values that are updated at run-time indices, and so are in memory however small.
        self.addressed: set[Value] = set()

    def __getitem__(self, x: Value) -> View:
        if x not in self.views:
            self.views[x] = self._literal(x)
        return self.views[x]

    def __setitem__(self, x: Value, view: View) -> None:
        self.views[x] = view

    def _literal(self, x: Value) -> View:
        if (number := uniform(x)) is not None:
            return Mapped(self.b, x.type, lambda _: self.b.constant(number, x.dtype))

        def element(position: Position) -> Node:
            return self.b.constant(x.const[tuple(np.array(k.offsets) for k in position)], x.dtype)

        return Registers.of(self.b, x.type, self.layout(x), element)

    def layout(self, x: Value) -> Layout:
        return self.layouts.get(x) or natural(x.shape, self.schedule.width)

    def is_small(self, x: Value) -> bool:
        """Whether it is held in registers once it is computed."""
        return self.layout(x).vectors <= self.schedule.unrolled and x not in self.addressed

    def registers(self, x: Value, element: Callable[[Position], Node]) -> Registers:
        return Registers.of(self.b, x.type, self.layout(x), element)

    def buffer(self, x: Value) -> Buffer:
        return self.b.buffer(x.type, self.layout(x).strides)
