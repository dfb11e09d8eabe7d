"""A trace as the log stores it."""

import base64
import json
import re
import zlib
from typing import Any

#: The code of a call, as earlier releases logged it, imports our names from where they were
#: defined. These are the packages that those were in, by the public module that has the names.
_FORMER_HOMES = {
    "workbench": "api|frontend|instruments|pipeline",
    "workbench.extend": "calculus|driver|ir|passes",
}


def packed(trace: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(trace).encode())).decode()


def unpacked(text: str) -> dict[str, Any]:
    trace: dict[str, Any] = json.loads(zlib.decompress(base64.b64decode(text)))
    if "call" in trace:
        call = json.dumps(trace["call"])
        for public, former in _FORMER_HOMES.items():
            call = re.sub(rf"from workbench\.({former})\b[\w.]* ", f"from {public} ", call)
        trace["call"] = json.loads(call)
    return trace
