"""Times the peers. Each call gets a line of JSON in reply.

The arguments are a JSON list of calls, and the number of the GPU.
"""

import json
import os
import sys
from typing import Any


def answer(request: dict[str, Any], gpu: int) -> dict[str, Any]:
    reply: dict[str, Any] = {}
    try:
        # Imported here, so that a missing PyTorch is a reply like any other.
        from .measure import measure

        measure(request, gpu, reply)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reply["error"] = f"{type(error).__name__}: {first_line}"
    return reply


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print is no reply
    for request in json.loads(sys.argv[1]):
        reply = answer(request, int(sys.argv[2]))
        print(json.dumps(reply), file=replies, flush=True)
        if "CUDA error" in reply.get("error", ""):
            break  # the context may be lost, so the rest get a new process


if __name__ == "__main__":
    main()
