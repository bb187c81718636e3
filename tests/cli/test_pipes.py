"""A reader such as `head` leaves before the command has ended."""

import os
import subprocess
import sys

import pytest

# The command's work is left out, since only the printing is under test.
PROGRAM = """
import sys
import tpu_tune
from tpu_tune.cli.main import main
from tpu_tune.console.display import say

def describe_layout(model):
    say("Working.")
    return "\\n".join(["word " * 20] * int(model))

tpu_tune.describe_layout = describe_layout
sys.exit(main(sys.argv[1:]))
"""


def run_with_closed(stream, *arguments):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], env=buffered, text=True, **streams)
    os.close(writer)
    return done


@pytest.mark.parametrize("lines", ["1", "5000"], ids=["at the last flush", "while printing"])
def test_a_closed_stdout_ends_it_quietly(lines):
    done = run_with_closed("stdout", "layout", "--model", lines)
    assert (done.returncode, done.stderr) == (141, "Working.\n")


def test_a_closed_stderr_costs_only_the_messages():
    done = run_with_closed("stderr", "layout", "--model", "3")
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 3)
