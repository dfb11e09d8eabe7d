"""The Python that measures a report's programs again, at its sizes and with its configs."""

import ast
import json
import keyword
from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench.compiler.frontend import syntax
from workbench.diagnostics.tables import Row, records
from workbench.experiments.options import rivals_in, timeout_in
from workbench.experiments.recipe import PRELUDE
from workbench.formats.trace import unpacked
from workbench.gallery import EXAMPLES

_START = """\
# The functions here come from a log, so read them first if that is not your own.
# It runs on stand-in data wherever it calls `stand_in`, so its times may differ from the report's.
"""
_STAND_INS = "stand-in data"
_WARNING = "These ran on made-up numbers, and not on the data that the report was measured on."


def script_of(rows: pd.DataFrame) -> str:
    """Each run is a paragraph, which prints its table. One that was made twice is there once."""
    runs = ("\n".join(_lines(records(own))) for _, own in rows.groupby("run", sort=False))
    return "\n\n".join([_START + PRELUDE, *dict.fromkeys(runs)]) + "\n"


def _lines(run: list[Row]) -> Iterator[str]:
    first, traces = run[0], (unpacked(row["trace"]) for row in run if row["trace"])
    call = next(traces, {}).get("call") or {"setup": [], "passes": {}, "parts": {}}
    yield f"# {_remark(first['program'])} {_remark(first['size'] or '')}".rstrip()
    yield from [f"# From: {_remark(first['command'])}"] if first["command"] else ()
    yield f"with jax.enable_x64({bool(first['x64'])}):"
    passes = call["passes"].items()
    body = [
        *call["setup"],
        *(text or f"# Add the pass {name!r} here, as it was." for name, text in passes),
        *_subject(first, call["parts"]),
    ]
    title = f"\n{first['program']} {first['size'] or ''}".rstrip()
    is_made_up = any("stand_in(" in text for text in body)
    tags = (*first["tags"], *[_STAND_INS] * is_made_up)
    body += [
        f"print({title + f', on {_STAND_INS}. {_WARNING}' * is_made_up!r})",
        *_measuring(run, call["parts"], tuple(dict.fromkeys(tags))),
        *(f"wb.extend.unregister({name!r})" for name, text in passes if text),
    ]
    yield from (f"    {line}".rstrip() for text in body for line in text.split("\n"))


def _remark(text: str) -> str:
    return repr(text)[1:-1]


def _subject(first: Row, parts: dict[str, Any]) -> Iterator[str]:
    if first["target"] in EXAMPLES:
        seed = 0 if first["strategy"] else first["seed"] or 0
        yield f"_f, _args = EXAMPLES[{first['target']!r}].at({first['size']!r}, seed={seed})"
        return
    name = first["program"]
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "f"
    types = zip(json.loads(first["dtypes"]), json.loads(first["shapes"]), strict=True)
    listed = _remark(", ".join(f"{dtype}{shape}" for dtype, shape in types))
    missing = "  # The log has no code for this, so define it first"
    yield f"_f = {parts.get('f') or f'{name}{missing}.'}"
    yield f"_args = {parts.get('args') or f'args{missing}: {listed}'}"


def _literal_keywords(text: str) -> str | None:
    """The keyword arguments written afresh, if each is a literal or a `Config` of literals."""

    def keywords(call: ast.expr, function: str) -> str:
        if not isinstance(call, ast.Call) or call.args or ast.unparse(call.func) != function:
            raise ValueError
        if not all(x.arg for x in call.keywords):
            raise ValueError
        return ", ".join(f"{x.arg}={value(x.value)}" for x in call.keywords)

    def value(node: ast.expr) -> str:
        if isinstance(node, ast.Call):
            return f"wb.Config({keywords(node, 'wb.Config')})"
        return repr(ast.literal_eval(node))

    try:
        (statement,) = syntax.parse(f"tune({text})").body
        return keywords(statement.value, "tune") if isinstance(statement, ast.Expr) else None
    except (SyntaxError, TypeError, ValueError):
        return None


def _measuring(run: list[Row], parts: dict[str, Any], tags: tuple[str, ...]) -> Iterator[str]:
    first = run[0]
    shared = f"argnums={json.loads(first['argnums'])!r}" + ", has_aux=True" * bool(first["has_aux"])
    shared += f", device={first['device']!r}" + f", tags={tags!r}" * bool(tags)
    if first["strategy"]:
        search = ", ".join(f"{name}={first[name]!r}" for name in ("strategy", "schedule", "seed"))
        if (options := _literal_keywords(first["options"] or "")) is None:
            yield f"# It may also need: {_remark(first['options'])}"
        arguments = ", ".join(filter(None, ["_f, *_args", shared, search, options]))
        yield f"wb.tune({arguments})"
    configs = [row for row in run if row["config"] and row["kind"] == "comparison"]
    if configs and first["origin"] == "ablate":
        yield f"print(wb.ablate({_ablated(configs)}, {shared}, resume=False))"
    elif configs:
        others = [f"{key}={parts[key]}" for key in ("rivals", "baseline") if parts.get(key)]
        if first["target"] in EXAMPLES and "baseline" not in parts and not first["strategy"]:
            others.append(f"baseline=EXAMPLES[{first['target']!r}].baseline({first['size']!r})")
        elif parts.get("baseline", "") is None:
            yield f"print({_left_out('The function for the baseline')!r})"
        if (rivals := rivals_in(first["options"])) and not parts.get("rivals"):
            yield from _rivals(rivals, parts)
            others.append("rivals=_rivals")
        others += [f"rival_timeout_s={x!r}" for x in [timeout_in(first["options"])] if x]
        yield "_configs = {"
        yield from (f"    {x['variant']!r}: wb.Config.from_json({x['config']!r})," for x in configs)
        yield "}"
        given = f"sizes={{{first['size']!r}: _args}}" if first["size"] else "*_args"
        yield f"print(wb.compare({', '.join(['_f', given, shared, 'config=_configs', *others])}))"


def _left_out(what: str) -> str:
    return f"{what} is left out, since the log has no code for it. Add it to this script."


def _rivals(rivals: dict[str, str | None], parts: dict[str, Any]) -> Iterator[str]:
    yield "_rivals = {}"
    for name, built_in in rivals.items():
        if code := repr(built_in) if built_in else parts.get(f"rival {name}"):
            yield f"_rivals[{name!r}] = {code}"
        else:
            yield f"print({_left_out(f'The rival {name}')!r})"


def _ablated(configs: list[Row]) -> str:
    """The arguments of `ablate` that say what is measured."""
    first, passes = configs[0], [x["variant"].removeprefix("without ") for x in configs[1:]]
    program = f"{{{first['program']!r}: (_f, lambda *_: _args)}}"
    program = f"[{first['target']!r}]" if first["target"] in EXAMPLES else program
    sizes = f", sizes=[{first['size']!r}]" * bool(first["size"])
    config = f"config=wb.Config.from_json({first['config']!r})"
    return f"{program}{sizes}, seeds=[{first['seed'] or 0}], passes={passes!r}, {config}"
