"""Kernel IR as LLVM's instructions. A back end adds those for its arguments, memory and threads."""

from workbench.compiler.backends.kernel.ir import COMPARISONS, Block, Node
from workbench.compiler.backends.llvm.module import (
    Module,
    element_type,
    literal,
    padded,
    shuffle_mask,
    type_of,
    vector_type,
)

#: For floats, signed integers, and unsigned ones or flags. An `@` marks an intrinsic.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "max": ("@maximum", "@smax", "@umax"),
    "min": ("@minimum", "@smin", "@umin"),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
}
_INTRINSICS = {
    "abs": "fabs",
    "population_count": "ctpop",
    "clz": "ctlz",
    **{name: name for name in "ceil copysign floor fma round roundeven sqrt".split()},
}
_UNLIKELY = '!prof !{!"branch_weights", i32 2000, i32 1}'


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        #: The `alloca`s, which belong at the top.
        self.stack: list[str] = []
        self.names: dict[Node, str] = {}
        self.label = "entry"

    def fresh(self, stem: str = "%v") -> str:
        return f"{stem}{next(self.module.numbers)}"

    def emit(self, text: str) -> str:
        self.lines.append(f"{(name := self.fresh())} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def name(self, x: Node) -> str:
        if x.op != "constant":
            return self.names[x]
        element, numbers = element_type(x.dtype), [literal(k, x.dtype) for k in x.attribute]
        if len(numbers) == 1:
            return numbers[0] if x.lanes == 1 else f"splat ({element} {numbers[0]})"
        numbers += numbers[-1:] * (padded(x.lanes) - x.lanes)
        return f"<{', '.join(f'{element} {k}' for k in numbers)}>"

    def typed(self, *nodes: Node) -> str:
        return ", ".join(f"{type_of(x)} {self.name(x)}" for x in nodes)

    def resized(self, name: str, element: str, old: int, new: int) -> str:
        """The first `new` lanes. Any that are added repeat the last, and so are as harmless."""
        if old == new:
            return name
        picks = shuffle_mask([min(k, old - 1) for k in range(new)])
        type = vector_type(element, old)
        return self.emit(f"shufflevector {type} {name}, {type} poison, {picks}")

    def exact(self, x: Node) -> str:
        """Without the spare lanes."""
        return self.resized(self.name(x), element_type(x.dtype), padded(x.lanes), x.lanes)

    def block(self, block: Block) -> None:
        for node in block.nodes:
            method, first = getattr(self, f"_{node.op}", self._arithmetic), len(self.lines)
            if (name := method(node)) is not None:
                self.names[node] = name
            self.module.mark(self.lines, first, node.source)

    def _arithmetic(self, x: Node) -> str:
        first, kind = x.args[0], "fiub".index(x.args[0].dtype.kind)
        if x.op in COMPARISONS:
            is_equality = x.op in ("eq", "ne")
            prefix = ("ou"[x.op == "ne"], "s", "u", "u")[kind] * (not kind or not is_equality)
            test = f"{'icmp' if kind else 'fcmp'} {prefix}{x.op}"
            return self.emit(f"{test} {self.typed(first)}, {self.name(x.args[1])}")
        name = f"@{_INTRINSICS[x.op]}" if x.op in _INTRINSICS else _BINARY[x.op][min(kind, 2)]
        if name.startswith("@"):
            operands = self.typed(*x.args) + ", i1 false" * (x.op == "clz")
            return self.emit(f"call {type_of(x)} @llvm.{name[1:]}({operands})")
        second = self.name(x.args[1])
        if kind and x.op in ("div", "rem"):
            element, type = element_type(x.dtype), vector_type(element_type(x.dtype), x.lanes)
            result = self.emit(f"{name} {type} {self.exact(first)}, {self.exact(x.args[1])}")
            return self.resized(result, element, x.lanes, padded(x.lanes))
        return self.emit(f"{name} {self.typed(first)}, {second}")

    def _neg(self, x: Node) -> str:
        return self.emit(f"fneg {self.typed(*x.args)}")

    def _select(self, x: Node) -> str:
        return self.emit(f"select {self.typed(*x.args)}")

    def _cast(self, x: Node) -> str:
        old, new = x.args[0].dtype, x.dtype
        if element_type(old) == element_type(new):
            return self.name(x.args[0])
        is_wider = new.itemsize > old.itemsize or old.kind == "b"
        if old.kind == "f":
            floats = "fpext" if is_wider else "fptrunc"
            name = floats if new.kind == "f" else "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = ("sext" if old.kind == "i" else "zext") if is_wider else "trunc"
        return self.emit(f"{name} {self.typed(*x.args)} to {type_of(x)}")

    def _bitcast(self, x: Node) -> str:
        return self.emit(f"bitcast {self.typed(*x.args)} to {type_of(x)}")

    def _splat(self, x: Node) -> str:
        first = self.emit(f"insertelement {type_of(x)} poison, {self.typed(*x.args)}, i32 0")
        picks = f"<{padded(x.lanes)} x i32> zeroinitializer"
        return self.emit(f"shufflevector {type_of(x)} {first}, {type_of(x)} poison, {picks}")

    def _lane(self, x: Node) -> str:
        return self.emit(f"extractelement {self.typed(*x.args)}, i32 {x.attribute}")

    def _shuffle(self, x: Node) -> str:
        """The vectors among its sources are merged in a tree, and then the scalars are put in."""
        element, size = element_type(x.dtype), padded(x.lanes)
        picks = [*x.attribute, *[(-1, 0)] * (size - x.lanes)]
        parts = [
            (
                self.name(source),
                padded(source.lanes),
                [k if own == j else None for own, k in picks],
            )
            for j, source in enumerate(x.args)
            if source.lanes > 1
        ]
        is_raw = True
        while len(parts) > 1 or (parts and is_raw):
            pairs = (parts[k : k + 2] for k in range(0, len(parts), 2))
            parts, is_raw = [self._merged(element, pair) for pair in pairs], False
        result = parts[0][0] if parts else "zeroinitializer"
        for lane, (j, _) in enumerate(x.attribute):
            if x.args[j].lanes == 1:
                scalar = self.typed(x.args[j])
                result = self.emit(f"insertelement {type_of(x)} {result}, {scalar}, i32 {lane}")
        return result if size == x.lanes else self.emit(f"freeze {type_of(x)} {result}")

    def _merged(
        self, element: str, parts: list[tuple[str, int, list[int | None]]]
    ) -> tuple[str, int, list[int | None]]:
        """Each part is a vector, its length, and its lane for each lane of the result."""
        width = max(length for _, length, _ in parts)
        names = [self.resized(name, element, length, width) for name, length, _ in parts]
        picks = [
            next((j * width + k for j, k in enumerate(own) if k is not None), None)
            for own in zip(*(lanes for _, _, lanes in parts), strict=True)
        ]
        type, second = vector_type(element, width), [*names, "poison"][1]
        name = self.emit(f"shufflevector {type} {names[0]}, {type} {second}, {shuffle_mask(picks)}")
        return name, len(picks), [None if own is None else k for k, own in enumerate(picks)]

    def library(self, name: str, like: Node, arity: int) -> str:
        """The function that stands for the C library's of this name."""
        return self.module.library(name, like, arity)

    def _library(self, x: Node) -> str:
        function = self.library(x.attribute, x, len(x.args))
        return self.emit(f"call {type_of(x)} {function}({self.typed(*x.args)})")

    def _fallback(self, x: Node) -> str:
        is_usual, usual, *operands = x.args
        flag, rare, after = self.exact(is_usual), self.fresh("rare"), self.fresh("after")
        if x.lanes > 1:
            flag = self.emit(f"call i1 @llvm.vector.reduce.and(<{x.lanes} x i1> {flag})")
        self.lines.append(f"br i1 {flag}, label %{after}, label %{rare}, {_UNLIKELY}")
        before = self.label
        self.start(rare)
        function = self.library(x.attribute, x, len(operands))
        slow = self.emit(f"call {type_of(x)} {function}({self.typed(*operands)}) cold")
        mixed = self.emit(f"select {self.typed(is_usual, usual)}, {type_of(x)} {slow}")
        self.lines.append(f"br label %{after}")
        self.start(after)
        return self.emit(f"phi {type_of(x)} [{self.name(usual)}, %{before}], [{mixed}, %{rare}]")

    def _seal(self, x: Node) -> str:
        return self.name(x.args[0])

    def _advance(self, x: Node) -> str:
        return self.emit(f"getelementptr i{8 * x.attribute}, {self.typed(*x.args)}")

    def address(self, pointer: Node, itemsize: int) -> str:
        """Where an element is in memory, with its type."""
        return self.typed(pointer)

    def _load(self, x: Node) -> str:
        """A flag is a byte in memory."""
        (pointer,), is_flag, size = x.args, x.dtype.kind == "b", x.dtype.itemsize
        element = "i8" if is_flag else element_type(x.dtype)
        type = vector_type(element, x.lanes)
        if pointer.lanes == 1:
            name = self.emit(f"load {type}, {self.address(pointer, size)}, align {size}")
        else:
            operands = f"{self._pointers(pointer, size)}, {type} poison"
            name = self.emit(f"call {type} @llvm.masked.gather({operands})")
        name = self.resized(name, element, x.lanes, padded(x.lanes))
        if not is_flag:
            return name
        return self.emit(f"icmp ne {vector_type('i8', padded(x.lanes))} {name}, zeroinitializer")

    def _pointers(self, x: Node, size: int) -> str:
        return f"<{x.lanes} x ptr> {self.exact(x)}, i32 {size}, <{x.lanes} x i1> splat (i1 true)"

    def _store(self, x: Node) -> None:
        pointer, value = x.args
        name, type = self.exact(value), vector_type(element_type(value.dtype), value.lanes)
        if value.dtype.kind == "b":
            name = self.emit(f"zext {type} {name} to {(type := vector_type('i8', value.lanes))}")
        size = value.dtype.itemsize
        if pointer.lanes == 1:
            self.lines.append(f"store {type} {name}, {self.address(pointer, size)}, align {size}")
        else:
            operands = f"{type} {name}, {self._pointers(pointer, size)}"
            self.lines.append(f"call void @llvm.masked.scatter({operands})")

    def counted(self, body: Block, first: str, limit: str | None) -> None:
        """With no `limit`, it runs while its first variable is true, which is tested at the top."""
        (counter, *phis), before = body.params, self.label
        head, after = self.fresh("loop"), self.fresh("after")
        self.names |= {x: self.fresh() for x in body.params}
        self.lines.append(f"br label %{head}")
        self.start(head)
        top = len(self.lines)
        if limit is None:
            taken = self.fresh("body")
            self.lines.append(f"br {self.typed(phis[0])}, label %{taken}, label %{after}")
            self.start(taken)
        self.block(body)
        following = self.emit(f"add nuw nsw i64 {self.name(counter)}, 1")
        if limit is None:
            self.lines.append(f"br label %{head}")
        else:
            more = self.emit(f"icmp slt i64 {following}, {limit}")
            self.lines.append(f"br i1 {more}, label %{head}, label %{after}")
        pairs = [(first, following), *(tuple(map(self.name, x.args)) for x in phis)]
        self.lines[top:top] = [
            f"{self.name(x)} = phi {type_of(x)} [{start}, %{before}], [{new}, %{self.label}]"
            for x, (start, new) in zip(body.params, pairs, strict=True)
        ]
        if limit is not None:
            self.names |= {x: new for x, (_, new) in zip(body.params, pairs, strict=True)}
        self.start(after)

    def _loop(self, x: Node) -> None:
        (body,) = x.attribute
        self.counted(body, "0", None if x.args else str(body.params[0].attribute))

    def _exit(self, x: Node) -> str:
        return self.name(x.args[0])

    def _branch(self, x: Node) -> str:
        """Its name is the list of the blocks that its arms end in."""
        labels, after, ends = [self.fresh("arm") for _ in x.attribute], self.fresh("after"), []
        cases = (f"{type_of(x.args[0])} {k}, label %{own}" for k, own in enumerate(labels[:-1]))
        self.lines.append(f"switch {self.typed(*x.args)}, label %{labels[-1]} [{' '.join(cases)}]")
        for label, arm in zip(labels, x.attribute, strict=True):
            self.start(label)
            self.block(arm)
            self.lines.append(f"br label %{after}")
            ends.append(self.label)
        self.start(after)
        return " ".join(ends)

    def _merge(self, x: Node) -> str:
        pairs = zip(x.args, self.names[x.attribute].split(), strict=True)
        sources = ", ".join(f"[{self.name(own)}, %{label}]" for own, label in pairs)
        return self.emit(f"phi {type_of(x)} {sources}")
