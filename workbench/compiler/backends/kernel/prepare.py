"""The last rewrites before planning. They make the kinds of operation that only kernels have.

    fma        a product that has one user, and the sum that uses it
    contract   a `dot` with its result's axes in any order, and with what is added to it
    overlay    an update at indices that are known, which fuses as a pad does
    threefry   one of the two words of a hash
    lower_power, log_of_base   the two partial derivatives of a power, which share its work
    decay, log1p_of_decay      exp(-|x|) and log1p of that, whose ranges are known

Products are fused here and not by LLVM, so a value has the same bits wherever it is computed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from workbench.compiler.backends.kernel.editing import made
from workbench.compiler.backends.kernel.plan import has_elements
from workbench.compiler.backends.kernel.sigmoids import argument
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.dataflow import cone, operands
from workbench.compiler.ir.nodes import Op, Region, Value, kind_of
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import definition

#: An array is updated in place, and not copied, if it is this large and most of it stays.
_LARGE = 128
#: A sum over several axes of this many elements goes row by row, so that threads can share it.
_LONG_SUM = 8192


def prepared(region: Region) -> Region:
    """`region` is spent."""
    return _Preparation(region).region


def _is_one_less(exponent: Value, other: Value) -> bool:
    """A known exponent that is a multiple of a half is quicker by roots."""
    if less := exponent.made_by("sub"):
        return less.args[0] is other and bool(uniform(less.args[1]) == 1)
    low, high = uniform(exponent), uniform(other)
    return low is not None and high is not None and bool(high - 1 == low and 2 * low % 1)


class _Preparation:
    def __init__(self, region: Region) -> None:
        self._uses = Counter([*region.results, *(x for op in region.ops for x in operands(op))])
        self._ops: list[Op] = []
        self._here = {x for op in region.ops for x in op.results}
        #: By base and exponent.
        self._powers: dict[Value, dict[Value, Value]] = defaultdict(dict)
        for op in region.ops:
            self._ops += list(self._rewritten(op))
        self.region = Region(region.params, cone(self._ops, region.results), region.results)

    def _private(self, x: Value, *kinds: str) -> Op | None:
        """The operation that makes `x`, if it may be merged into the one user that it has."""
        return x.made_by(*kinds) if self._uses[x] == 1 and x in self._here else None

    def _rewritten(self, op: Op) -> Iterator[Op]:
        kind = kind_of(op)
        if op.regions:
            yield replace(op, regions=list(map(prepared, op.regions)))
        elif kind == "threefry2x32":
            for k, x in enumerate(op.results):
                yield Op(kind="threefry", args=op.args, results=[x], params={"word": k})
        elif kind == "any_member":
            yield replace(op, kind="any", params={"axes": tuple(range(len(op.args[0].shape)))})
        elif kind == "dot":
            left, right, out = subscripts_of(op)
            order = [*out, *(k for k in left if k not in out)]
            axes = tuple(tuple(map(order.index, own)) for own in (left, right))
            yield replace(op, kind="contract", params={"axes": axes})
        elif kind == "transpose":
            yield self._transposed_product(op) or op
        elif kind in ("add", "sub"):
            yield self._added_product(op) or self._multiply_add(op) or op
        elif kind == "pow":
            yield self._lower_power(op) or op
        elif kind == "log":
            yield self._log_of_base(op) or op
        elif kind == "exp" and (signed := argument(op)):
            yield replace(op, kind="decay", args=[signed])
        elif kind == "log1p" and op.args[0].made_by("decay"):
            yield replace(op, kind="log1p_of_decay")
        elif kind == "update":
            yield self._overlay(op) or op
        elif definition(op).combines and len(op.params["axes"]) > 1:
            yield self._row_by_row(op) or op
        else:
            yield op

    def _transposed_product(self, op: Op) -> Op | None:
        product, order = self._private(op.args[0], "contract"), op.params["axes"]
        if product is None or len(product.args) > 2:
            return None
        axes = tuple(
            tuple(order.index(k) if k in order else k for k in own)
            for own in product.params["axes"]
        )
        return replace(product, results=op.results, params={"axes": axes})

    def _added_product(self, op: Op) -> Op | None:
        if op.kind == "add" and op.args[0].shape == op.args[1].shape:
            for other, x in (op.args, op.args[::-1]):
                if (product := self._private(x, "contract")) and len(product.args) == 2:
                    return replace(product, args=[*product.args, other], results=op.results)
        return None

    def _multiply_add(self, op: Op) -> Op | None:
        """Reverse mode often negates a product before it adds it."""
        for k in (1, 0) if op.result.dtype.kind == "f" else ():
            minus = self._private(op.args[k], "neg")
            product = self._private(minus.args[0] if minus else op.args[k], "mul")
            if product and product.result.shape == op.result.shape:
                signs = bool(minus) != ((op.kind, k) == ("sub", 1)), (op.kind, k) == ("sub", 0)
                args = [*product.args, op.args[1 - k]]
                return replace(op, kind="fma", args=args, params={"negated": signs})
        return None

    def _lower_power(self, op: Op) -> Op | None:
        """JAX's derivative of x ** y has x ** (y - 1)."""
        x, exponent = op.args
        higher = (own for y, own in self._powers[x].items() if _is_one_less(exponent, y))
        power = next(higher, None)
        self._powers[x][exponent] = op.result
        return replace(op, kind="lower_power", args=[*op.args, power]) if power else None

    def _log_of_base(self, op: Op) -> Op | None:
        """It also has the logarithm of x, or of 1 in place of 0."""
        if not (choice := op.args[0].made_by("select")):
            return None
        test, (_, one, x) = choice.args[0].made_by("eq"), choice.args
        is_guard = test and test.args[0] is x and (uniform(test.args[1]), uniform(one)) == (0, 1)
        is_shared = x.shape == op.result.shape and self._powers[x]
        return replace(op, kind="log_of_base", args=[x]) if is_guard and is_shared else None

    def _overlay(self, op: Op) -> Op | None:
        whole, part, *starts = op.args
        is_computed = whole in self._here and whole.op is not None and has_elements(whole.op)
        is_sparse = whole.size >= max(_LARGE, 4 * part.size) and not is_computed
        if is_sparse or not all(map(foldable, starts)):
            return None
        room = (n - size for n, size in zip(whole.shape, part.shape, strict=True))
        firsts = tuple(min(max(int(x.const), 0), n) for x, n in zip(starts, room, strict=True))
        return replace(op, kind="overlay", args=[whole, part], params={"starts": firsts})

    def _row_by_row(self, op: Op) -> Op | None:
        (x,), (first, *rest) = op.args, op.params["axes"]
        if x.size < _LONG_SUM or x.size // x.shape[first] // op.result.size < 64:
            return None
        type = x.type.with_shape([n for k, n in enumerate(x.shape) if k not in rest])
        rows = made(self._ops, op.kind, [x], type, axes=tuple(rest))
        return replace(op, args=[rows], params={"axes": (first,)})
