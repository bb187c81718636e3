"""Runs the command in a new process, with an environment like a user's."""

import os
import subprocess
import sys

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def users_environment(**added):
    ours = ("JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS", "KERAS_BACKEND")
    return {name: value for name, value in os.environ.items() if name not in ours} | added


def tpu_tune_command(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "tpu_tune.cli.main", *map(str, arguments)]
    done = subprocess.run(
        command, env=users_environment(**environment), cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done
