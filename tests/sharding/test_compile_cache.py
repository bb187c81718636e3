import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import config

from tpu_tune.sharding import compile_cache, hosts

# Each process prints a sum over both, and how often it ran the compiler.
HOST = """
import sys, jax, numpy as np
from tpu_tune.config.settings import HostSettings
from tpu_tune.sharding import compile_cache, devices, hosts

settings = HostSettings(coordinator=sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
mesh = jax.sharding.Mesh(np.array(devices.find_devices(simulate=2, others=settings)), "x")
values = hosts.put(np.arange(8, dtype=np.float32), jax.NamedSharding(mesh, jax.P("x")))
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
step = compile_cache.compile_or_load(jax.jit(lambda x: (x * x).sum()).lower(values), mesh, None)
print("result", step(values), events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


@pytest.mark.slow
def test_no_host_compiles_again_after_a_restart(tmp_path):
    def start_both():
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        environment = {
            name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"
        }
        both = [
            subprocess.Popen(
                [sys.executable, "-c", HOST, address, str(number)],
                env=environment | {"XDG_CACHE_HOME": str(tmp_path / str(number))},
                stdout=subprocess.PIPE,
                text=True,
            )
            for number in range(2)
        ]
        try:
            return [process.communicate(timeout=120)[0].split()[-2:] for process in both]
        finally:
            for process in both:
                process.kill()

    assert start_both() == [["140.0", "1"]] * 2
    assert start_both() == [["140.0", "0"]] * 2


@pytest.fixture
def second_host(tmp_path, monkeypatch):
    """Gives a function's result on [0, 1, 2, 3], and whether it had to be compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hosts, "is_first", lambda: False)

    def run(function, devices=(0, 1), options=None):
        mesh = jax.sharding.Mesh(np.array(jax.devices())[list(devices)], "x")
        values = hosts.put(np.arange(4, dtype=np.float32), jax.NamedSharding(mesh, jax.P("x")))
        lowered = jax.jit(function, compiler_options=options).lower(values)
        with mock.patch.object(
            type(lowered), "compile", autospec=True, side_effect=type(lowered).compile
        ) as spy:
            result = compile_cache.compile_or_load(lowered, mesh, options)(values)
        return np.asarray(result).tolist(), spy.called

    # As on that host, JAX's own cache gets nothing.
    with config.persistent_cache_min_compile_time_secs(1e9):
        yield run


def test_only_the_same_program_on_the_same_devices_is_reused(second_host, monkeypatch):
    assert second_host(lambda x: x * 2) == ([0, 2, 4, 6], True)
    assert second_host(lambda x: x * 2) == ([0, 2, 4, 6], False)
    assert second_host(lambda x: x * 3) == ([0, 3, 6, 9], True)
    assert second_host(lambda x: x * 2, devices=(1, 0))[1]
    assert second_host(lambda x: x * 2, options={"xla_embed_ir_in_executable": True})[1]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--some_flag=true")
    assert second_host(lambda x: x * 2)[1]


def test_a_damaged_file_is_replaced(second_host, tmp_path, capsys):
    second_host(lambda x: x + 5)
    (file,) = (tmp_path / "tpu-tune/steps").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert [second_host(lambda x: x + 5) for _ in range(2)] == [([5, 6, 7, 8], True), ([5, 6, 7, 8], False)]
    assert "compiled again" in capsys.readouterr().err


def test_a_file_that_another_user_could_have_written_is_not_loaded(second_host, tmp_path, monkeypatch):
    second_host(lambda x: x + 8)
    (file,) = (tmp_path / "tpu-tune/steps").iterdir()
    monkeypatch.setattr(
        compile_cache.serialize_executable, "deserialize_and_load", lambda *_: pytest.fail("it was loaded")
    )
    file.chmod(0o666)
    assert second_host(lambda x: x + 8) == ([8, 9, 10, 11], True)
    file.chmod(0o644)
    monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    assert second_host(lambda x: x + 8) == ([8, 9, 10, 11], True)


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(second_host, tmp_path, capsys):
    (tmp_path / "tpu-tune").write_text("")
    assert second_host(lambda x: x + 6) == ([6, 7, 8, 9], True)
    assert "cannot keep the compiled step" in capsys.readouterr().err


def test_a_program_that_calls_back_into_python_is_not_kept(second_host, tmp_path):
    assert second_host(lambda x: jax.pure_callback(np.negative, x, x), devices=[0]) == ([0, -1, -2, -3], True)
    assert not list(tmp_path.iterdir())


def test_what_jaxs_own_cache_holds_is_left_to_it(second_host, tmp_path):
    """As in a JAX_COMPILATION_CACHE_DIR that the first host shares."""
    with config.persistent_cache_min_compile_time_secs(0):
        second_host(lambda x: x + 7)
    (file,) = (tmp_path / "tpu-tune/steps").iterdir()
    file.unlink()
    assert [second_host(lambda x: x + 7)[0] for _ in range(2)] == [[7, 8, 9, 10]] * 2
    assert not file.exists()
