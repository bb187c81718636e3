"""Runs the command in a new process, with an environment like a user's."""

import os
import subprocess
import sys
import time

from tests.support import warm

COMMAND = [sys.executable, "-m", "tpu_tune.cli.main"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def users_environment(**added):
    ours = {"JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS", "KERAS_BACKEND"}
    ours |= {"JAX_DISABLE_MOST_OPTIMIZATIONS", "JAX_TRACEBACK_IN_LOCATIONS_LIMIT"}
    return {name: value for name, value in os.environ.items() if name not in ours} | added


def tpu_tune_command(*arguments, cwd=None, **environment):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=users_environment(**environment),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def start(*arguments, log, program=COMMAND[1:], **environment):
    """The command in the background, with the tests' quick compiler settings and their compile cache."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [*warm.python(), *program, *map(str, arguments)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=file,
            text=True,
        )
    process.log = log
    return process


def finish(*processes, code=0):
    """What each printed."""
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [p.returncode for p in processes] == [code] * len(processes), [
        p.log.read_text()[-2000:] for p in processes
    ]
    return printed


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), [
            p.log.read_text()[-2000:] for p in processes
        ]
        time.sleep(0.005)


def steps_logged(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0
