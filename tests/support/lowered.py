"""Counts what a lowered program does, from its StableHLO."""

import collections
import math
import re
from dataclasses import dataclass, field

_COLLECTIVES = ("all_gather", "all_to_all", "ragged_all_to_all", "reduce_scatter", "collective_permute")


@dataclass
class Work:
    """Of one step. Both branches of a condition count, apart from the experts' way out of an overflow."""

    flops: int = 0
    """Of XLA's matmuls on all devices, outside kernels."""
    flops_by_type: collections.Counter = field(default_factory=collections.Counter)
    kernels: collections.Counter = field(default_factory=collections.Counter)
    """How often a device calls each Pallas kernel."""
    collectives: collections.Counter = field(default_factory=collections.Counter)
    """Those that the program spells out. The compiler adds more."""
    loops: list = field(default_factory=list)
    """The trips of each loop that holds a matmul or a kernel, outer ones first."""


def work_of(lowered, mesh_shape):
    module = lowered.compiler_ir("stablehlo")
    functions = {op.name.value: op for op in module.body.operations if op.operation.name == "func.func"}
    work = Work()

    def visit(op, times, devices):
        name = op.operation.name
        if name == "func.call":
            return visit(functions[op.callee.value], times, devices)
        if name == "stablehlo.dot_general":
            flops = times * devices * _flops(op)
            work.flops += flops
            work.flops_by_type[str(op.operands[0].type.element_type)] += flops
            return True
        kind = op.call_target_name.value if name == "stablehlo.custom_call" else name.partition(".")[2]
        if kind == "tpu_custom_call":
            work.kernels[op.attributes["kernel_name"].value] += times
            return True
        if kind in _COLLECTIVES:
            work.collectives[kind] += times
        if name == "sdy.manual_computation":
            axes = re.findall(r'"(\w+)"', str(op.attributes["manual_axes"]))
            devices *= math.prod(mesh_shape[axis] for axis in axes)
        place, trips = len(work.loops), 1
        if name == "stablehlo.while":
            trips = _trips(op)
        regions = list(op.regions)
        if name == "stablehlo.case" and "expert_exchange/cond" in str(op.location):
            regions = regions[1:]  # The first is for an overflow.
        inner = [child for region in regions for block in region for child in block]
        computes = sum(visit(child, times * trips, devices) for child in inner) > 0
        if computes and name == "stablehlo.while":
            work.loops.insert(place, trips)
        return computes

    visit(functions["main"], 1, 1)
    return work


def _flops(dot):
    summed = re.search(r"lhs_contracting_dimensions = \[([\d, ]*)\]", str(dot.dot_dimension_numbers))
    sizes = [dot.operands[0].type.shape[int(d)] for d in summed[1].split(",")] if summed else []
    return 2 * math.prod(dot.results[0].type.shape) * math.prod(sizes)


def _trips(loop):
    """The constant that its counter is held against. A loop that may end early counts in full."""
    constants = [op for op in loop.regions[0].blocks[0] if op.operation.name == "stablehlo.constant"]
    return int(re.search(r"dense<(\d+)>", str(constants[0].value))[1]) if constants else 1
