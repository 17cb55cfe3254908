"""Runs a script under `watch`: `python -m kernproof._watch_script FOLDER OPTIONS SCRIPT [ARGS]`."""

import atexit
import json
import os
import runpy
import shutil
import signal
import sys
import traceback
from typing import Any

from ._floors import require_torch
from ._registry import Unavailable

WRONG, NOTHING_JUDGED, INTERRUPTED = 1, 2, 130


def main(package: str, options: str, script: str, *arguments: str) -> Any:
    """`package` is the binary's copy of this package, which the binary cannot remove itself."""
    own = os.getpid()
    atexit.register(_remove, package, own)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.argv[:] = [script, *arguments]
    try:
        require_torch()
        from ._watch import watch
    except Unavailable as error:
        return _refuse(str(error))
    except ImportError as error:
        return _refuse(f"{sys.executable}: {error}; install PyTorch there, or set KERNPROOF_PYTHON")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        with watch(**json.loads(options), quiet=True) as seen:
            status = _run(script)
    except ValueError as error:
        return _refuse(str(error))
    if os.getpid() != own:
        return status
    print(f"\nkernproof watch\n{seen}")
    return WRONG if seen.first_wrong else status or (0 if seen.calls else NOTHING_JUDGED)


def _run(script: str) -> Any:
    """Returns the script's exit status."""
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _remove(package: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(package, ignore_errors=True)


def _refuse(reason: str) -> int:
    print(f"error: {reason}", file=sys.stderr)
    return NOTHING_JUDGED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
