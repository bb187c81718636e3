"""The tests of the docs and the notebooks would pass whatever happened, if their `python` hid a failure."""

import os
import subprocess

import pytest

from tests.support import warm

CODE = "import jax, os, sys; print(os.getcwd(), sys.argv[1], jax.device_count(), input()); raise KeyError"


@pytest.mark.slow
def test_a_fork_gets_all_of_the_call_and_passes_its_failure_on(tmp_path):
    with warm.serving() as python:
        for devices in ("2", "3"):
            done = subprocess.run(
                [*python, "-c", CODE, "word"],
                cwd=tmp_path,
                env=os.environ | {"JAX_NUM_CPU_DEVICES": devices},
                input="typed",
                capture_output=True,
                text=True,
            )
            assert (done.returncode, done.stdout) == (1, f"{tmp_path} word {devices} typed\n")
            assert done.stderr.endswith("KeyError\n")
