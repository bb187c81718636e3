"""Tests that start processes would pass whatever happened, if their `python` hid a failure."""

import os
import subprocess

import pytest

from tests.support import warm

CODE = "import jax, os, sys; print(os.getcwd(), sys.argv[1], jax.device_count(), input()); raise KeyError"
WAIT = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print("ready", flush=True)
time.sleep(60)
"""
pytestmark = pytest.mark.slow


def test_a_fork_gets_all_of_the_call_and_passes_its_failure_on(tmp_path):
    for devices in ("2", "3"):
        done = subprocess.run(
            [*warm.python(), "-c", CODE, "word"],
            cwd=tmp_path,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": devices},
            input="typed",
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (1, f"{tmp_path} word {devices} typed\n")
        assert done.stderr.endswith("KeyError\n")


def test_two_run_at_once_and_each_gets_its_own_signal():
    stopped, killed = (
        subprocess.Popen([*warm.python(), "-c", WAIT], stdout=subprocess.PIPE, text=True) for _ in range(2)
    )
    assert [process.stdout.readline() for process in (stopped, killed)] == ["ready\n"] * 2
    killed.kill()
    assert killed.communicate(timeout=20)[0] == ""  # The pipe closes only when the fork has ended too.
    stopped.terminate()
    assert (stopped.communicate(timeout=20)[0], stopped.returncode) == ("", 7)
