import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.moe import placement
from tpu_tune.sharding.mesh import make_mesh

LOAD = np.array([[9, 8, 7, 6, 1, 1, 1, 1]])


def test_greedy_placement_by_hand():
    slots = placement.place(LOAD[0], hosts=[0, 0, 0, 0])[None]
    assert placement.device_load(LOAD, np.arange(8)[None], 4).tolist() == [[17, 13, 2, 2]]
    assert placement.device_load(LOAD, slots, 4).tolist() == [[10, 9, 8, 7]]
    assert placement.imbalance(LOAD, slots, 4).tolist() == [10 / 8.5]


def test_hosts_are_evened_before_their_devices():
    loads = placement.device_load(LOAD, placement.place(LOAD[0], hosts=[0, 0, 1, 1])[None], 4)
    assert loads.reshape(2, 2).sum(axis=1).tolist() == [17, 17]


def test_a_move_takes_each_expert_to_its_new_slot():
    random = np.random.default_rng(0)
    old, new = (np.stack([random.permutation(8) for _ in range(3)]) for _ in range(2))
    experts = random.normal(size=(3, 8, 4)).astype("f")

    def arranged(slots):
        return np.take_along_axis(experts, np.argsort(slots)[..., None], axis=1)

    mesh = make_mesh({"expert": 4, "model": 2}, jax.devices()).backend_mesh
    weights = jax.device_put(arranged(old), NamedSharding(mesh, PartitionSpec(None, "expert", "model")))
    np.testing.assert_array_equal(placement.moved(weights, old, new), arranged(new))
