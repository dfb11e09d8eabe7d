"""Giving values names that are distinct, and legal in Python."""

import keyword
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from workbench import compat
from workbench.compiler.ir.nodes import Op, Opaque, Source, Value

_AUTOMATIC = re.compile(r"v\d+(_\d+)*")
_RESERVED = {"jax", "jnp", "lax", "np", "rt", "_", "value_and_grad", *keyword.kwlist}


def is_users(name: str | None) -> bool:
    """Whether a name says something, rather than being a mere number."""
    return name is not None and not _AUTOMATIC.fullmatch(name)


class Names:
    """Distinct identifiers, each as near as it can be to the name asked for."""

    def __init__(self) -> None:
        self._global = set(_RESERVED)
        self._local: set[str] = set()
        self._ever: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._given: dict[Value, str] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Name the values of a function that sees none of the enclosing one's."""
        outer = self._local, self._uses
        self._local, self._uses = set(), Counter()
        yield
        self._local, self._uses = outer

    def fresh(self, wanted: str, *, is_global: bool = False) -> str:
        letters = unicodedata.normalize("NFKC", wanted)
        stem = "".join(c if f"_{c}".isidentifier() else "_" for c in letters).strip("_") or "v"
        name = stem = stem if stem.isidentifier() else f"v{stem}"
        while name in self._global or name in (self._ever if is_global else self._local):
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        (self._global if is_global else self._local).add(name)
        self._ever.add(name)
        return name

    def __call__(self, value: Value) -> str:
        if value not in self._given:
            wanted = "const" if value.is_const else value.name or "t"
            self._given[value] = self.fresh(wanted, is_global=value.is_const)
        return self._given[value]


def cell_of(file: str) -> str | None:
    """As a notebook's margin names it, if the file is a cell that this process has run."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and shell.compile.format_code_name(file)
    return f"cell {label[1].removeprefix('In')}" if label else None


def place_of(source: Source) -> str:
    """A notebook numbers each cell's lines apart."""
    cell = cell_of(source.file)
    return f"line {source.line}" + f" of {cell}" * bool(cell)


def at_line(source: Source | None) -> str:
    return f" on {place_of(source)}" if source else ""


def spoken(op: Op) -> str:
    """What a user would call an operation."""
    if isinstance(op, Opaque) and (own := compat.name_of_class(op.params)):
        return own
    if isinstance(op, Opaque):
        return op.primitive.rpartition(":")[2].strip("_").removesuffix("_impl")
    return {"select": "where", "integer_pow": "pow", "dot": "matmul"}.get(op.kind, op.kind)
