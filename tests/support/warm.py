"""A `python` that starts in a moment, as a fork of a process that has imported our large dependencies.

Each call is still a process of its own, with the caller's arguments, folder, environment and streams, which
imports tpu_tune and starts JAX's devices by itself. It takes `SCRIPT`, `-m MODULE` and `-c CODE`. SIGINT and
SIGTERM are passed on to it, and it is killed with its caller. What the dependencies read from the environment
when they are imported is the server's, except for the number of devices and the compiler's effort.
"""

import atexit
import contextlib
import functools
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
ENVIRONMENT = dict(os.environ)
"""As it is before any test changes it."""
_servers = contextlib.ExitStack()


@functools.cache
def python():
    """The command that stands for `python`. Its server starts at the first call, and ends with the tests."""
    atexit.register(_servers.close)
    return _servers.enter_context(_serving())


@contextlib.contextmanager
def _serving():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        # A fork's sys.stdout remembers whether the server's could seek, so that one is a pipe.
        with subprocess.Popen(
            command, env=ENVIRONMENT, pass_fds=[listener.fileno()], stdout=subprocess.PIPE
        ) as server:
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
        answers = server.makefile()
        child = int(answers.readline())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(child, number))
        sys.exit(int(answers.readline()))


def _serve(descriptor):
    """Returns only in a fork, with the arguments that it is to run."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.set_threshold(50_000, 20, 100)
    gc.freeze()  # Forks then neither scan nor copy what is loaded.
    with socket.socket(fileno=int(descriptor)) as listener:
        callers = {}  # By the child's process id.
        while True:
            if select.select([listener], [], [], 0.005 if callers else None)[0]:
                caller, _ = listener.accept()
                if not (child := os.fork()):
                    break
                callers[child] = caller
                with contextlib.suppress(OSError):
                    caller.sendall(f"{child}\n".encode())
            callers = {child: caller for child, caller in callers.items() if _is_running(child, caller)}
    _, streams, _, _ = socket.recv_fds(caller, 1, 3)
    arguments, folder, environment = json.loads(caller.makefile().readline())
    for connection in (caller, *callers.values()):
        connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config = sys.modules["jax"].config
    config.update("jax_num_cpu_devices", int(environment.get("JAX_NUM_CPU_DEVICES", -1)))
    config.update("jax_disable_most_optimizations", environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "true")
    return arguments


def _is_running(child, caller):
    """Tells the caller how the child ended, and ends the child if the caller has gone."""
    hung_up = select.poll()
    hung_up.register(caller, select.POLLHUP)
    if hung_up.poll(0):
        os.kill(child, signal.SIGKILL)
    ended, status = os.waitpid(child, os.WNOHANG)
    if ended:
        with caller, contextlib.suppress(OSError):
            caller.sendall(f"{os.waitstatus_to_exitcode(status)}\n".encode())
    return not ended


def _run(first, *rest):
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "call":
        _call(*sys.argv[2:])
    else:
        _run(*_serve(sys.argv[2]))
