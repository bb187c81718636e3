"""What the search makes of the experts' exchange, and what the TPU compiler does."""

import json
import re
import subprocess
import sys

import pytest

from tpu_tune import UserError
from tpu_tune.config.commands import PlanSettings
from tpu_tune.config.mesh_shape import every_axis
from tpu_tune.config.parsing import parse
from tpu_tune.families import known_config
from tpu_tune.planning import choices
from tpu_tune.planning.pricing import price
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import Slice, parse_slice, stand_in

QWEN = "Qwen/Qwen3-30B-A3B"


def first_choice(tpu, slices=1, **more):
    tpu = parse_slice(tpu, slices)
    given = {"model": QWEN, "tpu": tpu.name, "seq_len": 4096, "mesh": f"expert={tpu.all_devices}"}
    return ranked(parse(PlanSettings, given | {"batch_size": 8} | more), known_config(QWEN), tpu)[0]


def test_chunks_are_chosen_where_they_hide_traffic():
    chosen, whole = first_choice("v5e-8"), first_choice("v5e-8", exchange_chunks=1)
    assert (chosen.workload.exchange, chosen.workload.exchange_chunks) == ("all_to_all", 4)
    assert whole.price.expert_waiting == whole.price.expert_traffic > 0
    assert chosen.price.expert_waiting < 0.1 * chosen.price.expert_traffic
    assert chosen.price.kernels > whole.price.kernels
    assert first_choice("v5e-8", seq_len=128).workload.exchange_chunks == 1


@pytest.mark.parametrize("tpu", [Slice(stand_in("cpu", 2**30), 8), Slice(stand_in("gpu", 2**30), 8)])
def test_without_a_tpu_there_is_one_choice(tpu):
    assert choices.exchanges(tpu, every_axis({"expert": 8}), 8, None, None) == [("gather", 1)]


def test_two_levels_are_chosen_across_slices_and_refused_within_one():
    chosen, flat = first_choice("v6e-4", 2), first_choice("v6e-4", 2, exchange="all_to_all")
    assert chosen.workload.exchange == "two_level"
    assert chosen.price.expert_traffic < flat.price.expert_traffic / 2
    with pytest.raises(UserError, match=r"lies within one. Leave --exchange out, or take several slices"):
        first_choice("v5e-8", exchange="two_level")


LAYER = """
import json, sys
import tpu_tune, jax
from jax.sharding import NamedSharding, PartitionSpec
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.ops.tuning import compiler_options
from tpu_tune.moe.experts import Experts
from tpu_tune.moe.layer import ExpertWeights, MoeWeights, mixture
from tpu_tune.planning import compiler
from tpu_tune.sharding.mesh import make_mesh
from tpu_tune.sharding.target import Target

name, slices, way, chunks, tokens, width = json.loads(sys.argv[1])
devices = compiler.absent_devices(parse_slice(name, slices))
mesh = make_mesh({"expert": 8}, devices).backend_mesh
target = Target.of_devices(devices)

def array(shape, *axes):
    return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, PartitionSpec(*axes)))

def loss(weights, x):
    options = {"mesh": mesh, "target": target, "exchange": way, "chunks": chunks}
    y, _ = mixture(Experts(32, 2), weights, x, activation="silu", **options)
    return (y**2).sum()

weights = MoeWeights(array((width, 32)), *[ExpertWeights(array((32, width, width), "expert"))] * 3)
step = jax.jit(jax.grad(loss, 1), compiler_options=compiler_options(target, chunks))
print(step.lower(weights, array((8 * tokens, width), "expert")).compile().as_text())
"""


def compiled_layer(*given):
    done = subprocess.run([sys.executable, "-c", LAYER, json.dumps(given)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.libtpu
def test_the_compiler_runs_chunks_under_each_other_forward_and_backward():
    cost = price(compiled_layer("v5e-8", 1, "all_to_all", 4, 1024, 1024), parse_slice("v5e-8"))
    assert 0 < cost.expert_waiting < 0.4 * cost.expert_traffic


@pytest.mark.slow
@pytest.mark.libtpu
def test_on_two_slices_only_whole_tokens_cross():
    hlo = compiled_layer("v5e-4", 2, "two_level", 1, 64, 256)
    crossing = set(re.findall(r'_xla_megascale_transfer_type="(\w+)"', hlo))
    assert {"ALL_GATHER", "ALL_TO_ALL"} <= crossing
    assert "RAGGED_ALL_TO_ALL" not in crossing


def test_large_v5e_slices_gather_and_refuse_the_ragged_exchange():
    job = {"mesh": "expert=8,fsdp=4", "batch_size": 32}
    assert first_choice("v5e-32", **job).workload.exchange == "gather"
    assert first_choice("v6e-32", **job).workload.exchange == "all_to_all"
    with pytest.raises(UserError, match=r"no ragged all-to-all on v5e-32.*--exchange gather"):
        first_choice("v5e-32", **job, exchange="all_to_all")
