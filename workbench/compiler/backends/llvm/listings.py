"""A kernel's LLVM IR and its assembly, with the source line that each instruction comes from."""

import re
from collections.abc import Callable, Iterator, Sequence

from workbench.compiler.backends.llvm.module import MARK
from workbench.compiler.ir.nodes import Source

Listing = list[tuple[str, Source | None]]

_DEBUG_INFO = """
!llvm.dbg.cu = !{!0}
!llvm.module.flags = !{!2}
!0 = distinct !DICompileUnit(language: DW_LANG_C, file: !1, emissionKind: LineTablesOnly)
!1 = !DIFile(filename: "kernel", directory: "")
!2 = !{i32 2, !"Debug Info Version", i32 3}"""
_FUNCTION = (
    "distinct !DISubprogram(file: !1, unit: !0, type: !DISubroutineType(types: !{}), "
    "spFlags: DISPFlagDefinition)"
)


def _split(module: str) -> Iterator[tuple[str, int]]:
    """Each line, and the number in its mark. That counts the sources from 1, and is 0 for none."""
    for line in module.splitlines():
        text, _, number = line.partition(MARK)
        yield text, int(number or 0)


def llvm_listing(module: str, sources: Sequence[Source]) -> Listing:
    """Without its tables of constants."""
    return [(text, sources[k - 1] if k else None) for text, k in _split(module) if text[0] != "@"]


def assembly_listing(
    module: str, sources: Sequence[Source], assembly: Callable[[str], str]
) -> Listing:
    """Its instructions and their labels. Debug information changes none of them."""
    lines, functions = [], list[str]()
    for text, k in _split(module):
        if text.startswith("define"):
            functions.append(f"!{len(functions) + 3} = {_FUNCTION}")
            text = f"{text.removesuffix('{')} !dbg !{len(functions) + 2} {{"
        elif text.startswith(" ") and not text.endswith(":"):
            text += f", !dbg !DILocation(line: {k}, scope: !{len(functions) + 2})"
        lines.append(text)
    found, source = Listing(), None
    for line in assembly("\n".join([*lines, _DEBUG_INFO, *functions])).splitlines():
        if place := re.match(r"\s*\.loc\s+\d+\s+(\d+)", line):
            source = sources[int(place[1]) - 1] if int(place[1]) else None
        elif re.match(r"\s+[a-z@]", line):
            found.append((line.expandtabs(4), source))
        elif re.match(r"(\.?L|\$L__)BB\w+:|_?(kernel|handler|task|subroutine)\d*:", line):
            found.append((line, None))
    return found
