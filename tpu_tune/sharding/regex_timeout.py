"""Tries a layout's regexes in a process of its own, where one that backtracks without end can be stopped.

Keras matches rules with `re`, which has no time limit. Timing another engine would not predict it.
That process runs this file, so it imports only the standard library.
"""

import functools
import json
import re
import resource
import signal
import subprocess
import sys

_CPU_SECONDS = 1
_MEMORY_BYTES = 2**29


@functools.lru_cache(16)  # A plan resolves the same rules on hundreds of meshes.
def slow_rule(patterns: tuple[str, ...], paths: tuple[str, ...]) -> str | None:
    """The pattern at which matching all of them against `paths` runs out of time or memory, if it does."""
    can_backtrack = [pattern for pattern in patterns if re.search(r"[*+?{|]", pattern)]
    if not can_backtrack:
        return None
    trial = subprocess.run(
        [sys.executable, "-I", "-S", __file__],
        input=json.dumps([can_backtrack, paths]),
        capture_output=True,
        text=True,
    )
    if trial.returncode != -signal.SIGPROF and "MemoryError" not in trial.stderr:
        trial.check_returncode()
        return None
    return can_backtrack[int(trial.stdout.split()[-1])]


def _try_all() -> None:
    """Prints each pattern's index before it is tried."""
    patterns, paths = json.load(sys.stdin)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # Its signal ends the process.
    for index, source in enumerate(patterns):
        print(index, flush=True)
        pattern = re.compile(source)
        for path in paths:
            pattern.fullmatch(path)
            pattern.search(path)


if __name__ == "__main__":
    _try_all()
