"""A `python` that starts in a moment, as a fork of a process that has imported our large dependencies.

Each call is still a process of its own, with the caller's arguments, folder, environment and streams, which
imports tpu_tune and starts JAX's devices by itself. It takes `SCRIPT`, `-m MODULE` and `-c CODE`, one call
at a time. What the dependencies read from the environment when they are imported is the server's, except for
the number of devices.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED = (
    "jax.experimental.pallas.ops.tpu.splash_attention",
    "keras",
    "matplotlib.figure",
    "optax",
    "orbax.checkpoint",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
)


@contextlib.contextmanager
def serving():
    """Gives the command that stands for `python`."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        # A fork's sys.stdout remembers whether the server's could seek, so that one is a pipe.
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE) as server:
            listener.close()  # So that callers fail, and do not wait, if the server does.
            try:
                yield [sys.executable, "-IS", __file__, "call", address]
            finally:
                server.kill()


def _call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        sys.exit(int(server.makefile().readline()))


def _serve(descriptor):
    """Returns only in a fork, with the arguments that it is to run."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Forks then neither scan nor copy what is loaded.
    with socket.socket(fileno=int(descriptor)) as listener:
        while True:
            caller, _ = listener.accept()
            if not (child := os.fork()):
                break
            _watch(child, caller)
    _, streams, _, _ = socket.recv_fds(caller, 1, 3)
    arguments, folder, environment = json.loads(caller.makefile().readline())
    caller.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["jax"].config.update("jax_num_cpu_devices", int(environment.get("JAX_NUM_CPU_DEVICES", -1)))
    return arguments


def _watch(child, caller):
    """Tells the caller how the child ended, and ends the child if the caller goes first."""
    hung_up = select.poll()
    hung_up.register(caller, select.POLLHUP)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if hung_up.poll(20):
            os.kill(child, signal.SIGKILL)
    with caller, contextlib.suppress(OSError):
        caller.sendall(f"{os.waitstatus_to_exitcode(ended[1])}\n".encode())


def _run(first, *rest):
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "call":
        _call(*sys.argv[2:])
    else:
        _run(*_serve(sys.argv[2]))
