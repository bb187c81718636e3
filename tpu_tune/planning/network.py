"""Prices what a compiled step sends between slices. The compiler hands that to the hosts, as sends."""

from tpu_tune.ops import costs
from tpu_tune.planning.hlo import Instruction
from tpu_tune.sharding.hardware import Slice


def meeting(op: Instruction) -> str:
    """The name that a send shares with its receive."""
    return op.find(r'_xla_host_transfer_rendezvous="([^"]*)"') or ""


def send_seconds(send: Instruction, tpu: Slice) -> float:
    """As if every slice took part."""
    others = (tpu.count - 1) / tpu.count
    shares = {
        "ONE_TO_ONE": 1,
        "ALL_GATHER": tpu.count - 1,
        "ALL_REDUCE": 2 * others,
        "REDUCE_SCATTER": others,
        "ALL_TO_ALL": others,
    }
    kind = send.find(r'_xla_megascale_transfer_type="(\w+)"') or "ONE_TO_ONE"
    return costs.network_seconds(tpu, send.arrays[0].bytes * shares.get(kind, 1))
