"""Estimates a step's time from its optimized HLO, by simulating the compiler's schedule on one device.

Compute takes the compiler's own `estimated_cycles`, and a loop's body counts once for each trip. Splash
kernels and collectives are priced by `ops/costs.py`. An asynchronous collective is hidden only
as far as other work runs before its result is needed, and only while the links are not otherwise busy.
The experts' traffic counts as exposed whenever the core is idle while that traffic is on the links.
"""

import math
import re

from tpu_tune.moe.exchange import SCOPE
from tpu_tune.ops import costs
from tpu_tune.ops.attention import WINDOWED
from tpu_tune.ops.costs import Price
from tpu_tune.planning.hlo import Computation, HloModule, Instruction, parse_module
from tpu_tune.sharding.hardware import Slice

_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
)
_UNKNOWN_CYCLES = 2**63 - 1
# Instructions that move data, and for which the compiler may state no cycles.
_MOVES = ("fusion", "copy", "sort", "gather", "scatter", "concatenate", "transpose", "pad", "reshape")


def price(hlo_text: str, tpu: Slice, local_share: float = 0.0) -> Price:
    """`local_share` of the layers take the attention's branch for a window, where it has two."""
    module = parse_module(hlo_text)
    return _Timeline(module, module.entry, tpu, local_share).simulate()


class _Timeline:
    """One computation's run. Time passes on the core, on the links in each direction, and between slices."""

    def __init__(self, module: HloModule, name: str, tpu: Slice, local_share: float) -> None:
        self._local_share = local_share
        self._module, self._body, self._tpu = module, module.computations[name], tpu
        self._total = Price()
        self._links_free_at = [0.0, 0.0]
        self._network_free_at = 0.0
        self._arrivals: dict[str, float] = {}
        self._uncovered: dict[str, float] = {}
        self._expert_spans: list[tuple[float, float]] = []

    def simulate(self) -> Price:
        for instruction in self._body.values():
            self._run(instruction)
        self._wait_until(max(*self._links_free_at, self._network_free_at))
        return self._total

    def _run(self, op: Instruction) -> None:
        if op.opcode == "while":
            self._nested(op.callee("body"), self._module.trips(op))
        elif op.opcode == "call":
            self._nested(op.callee("to_apply"), 1)
        elif op.opcode == "conditional":
            branches = re.findall(r"%([\w.-]+)", op.attributes.partition("metadata=")[0])
            self._total += self._conditional(branches)
        elif op.find(r'custom_call_target="(tpu_custom_call)"'):
            self._total += Price(kernels=self._kernel_seconds(op))
        elif op.opcode == "send":
            self._send_between_slices(op)
        elif op.opcode == "recv-done":
            self._wait_until(self._arrivals.get(_rendezvous(op), 0))
        elif op.opcode.endswith("-done"):
            self._wait_until(self._arrivals.get(op.operands[0], 0))
        else:
            collectives = self._collectives(op, self._body)
            if seconds := self._cycle_seconds(op):
                self._total += Price(compute=seconds)
            elif op.opcode in _MOVES and not collectives:
                self._total += Price(compute=2 * op.bytes / self._tpu.chip.hbm_bandwidth)
            for collective, owner in collectives:
                self._communicate(op, collective, owner)

    def _nested(self, name: str, times: int) -> None:
        inner = self._inner(name) * times
        # Transfers that are still under way share the links with those inside.
        self._links_free_at = [
            at + inner.traffic / 2 if at > self._total.seconds else at for at in self._links_free_at
        ]
        self._total += inner

    def _communicate(self, op: Instruction, collective: Instruction, owner: Computation) -> None:
        # A collective that overlaps compute is repeated in each fusion that drives it, and only they hide it.
        if chain := collective.find(r'chain_id="(\d+)"'):
            if chain not in self._arrivals:
                self._arrivals[chain] = self._send(op, collective, owner)
                self._uncovered[chain] = self._transfer_seconds(op, collective, owner)
            self._uncovered[chain] -= self._cycle_seconds(op)
            if op.name.startswith("async-collective-done"):
                now, left = self._total.seconds, self._uncovered[chain]
                if self._is_experts(op, collective):
                    self._expert_spans.append((now, now + left))
                self._wait_until(max(self._arrivals.pop(chain), now + left))
        elif op.opcode.endswith("-start"):
            self._arrivals[op.name] = self._send(op, collective, owner)
        else:
            self._wait_until(self._send(op, collective, owner))

    def _send(self, op: Instruction, collective: Instruction, owner: Computation) -> float:
        """Books the links, and gives the time at which the transfer ends."""
        directions = [0, 1]
        if listed := collective.find(r"source_target_pairs=\{(.*?\})\}"):
            # A permutation and its inverse use the same links in opposite directions.
            pairs = re.findall(r"\{(\d+),(\d+)\}", listed)
            is_forward = sorted(pairs) < sorted(pair[::-1] for pair in pairs)
            directions = [1 if is_forward else 0]
        seconds = self._transfer_seconds(op, collective, owner)
        end = max(self._total.seconds, *(self._links_free_at[d] for d in directions)) + seconds
        for direction in directions:
            self._links_free_at[direction] = end
        traffic = seconds * len(directions) / 2
        self._total += Price(traffic=traffic)
        if self._is_experts(op, collective):
            self._total += Price(expert_traffic=traffic)
            if not collective.find(r'chain_id="(\d+)"'):  # What is left of a chain runs at its end.
                self._expert_spans.append((end - seconds, end))
        return end

    def _send_between_slices(self, send: Instruction) -> None:
        seconds = _send_seconds(send, self._tpu)
        end = self._network_free_at = max(self._total.seconds, self._network_free_at) + seconds
        self._arrivals[_rendezvous(send)] = end
        self._total += Price(traffic=seconds)
        if self._is_experts(send, send):
            self._total += Price(expert_traffic=seconds)
            self._expert_spans.append((end - seconds, end))

    def _is_experts(self, op: Instruction, collective: Instruction) -> bool:
        return any(part.find(rf'op_name="[^"]*({SCOPE})') for part in (op, collective))

    def _transfer_seconds(self, op: Instruction, collective: Instruction, owner: Computation) -> float:
        size = sum(owner[name].bytes for name in collective.operands)
        group = collective.group_size(self._tpu.devices)
        kind = collective.opcode.removesuffix("-start")
        if kind == "collective-permute":
            return costs.permute_seconds(self._tpu, size)
        if kind == "ragged-all-to-all":  # Unless it says how many rows it sends, its smaller buffer is full.
            buffer = min((owner[name].arrays[0] for name in collective.operands[:2]), key=lambda a: a.bytes)
            rows = int(collective.find(r"sending_(\d+)_rows") or buffer.shape[0])
            return costs.all_to_all_seconds(self._tpu, buffer.bytes * rows / buffer.shape[0], group)
        seconds = costs.ring_seconds(self._tpu, size * group if kind == "all-gather" else size, group)
        both_halves = kind == "all-reduce" and not op.callee("calls").startswith("all-reduce-scatter")
        return 2 * seconds if both_halves else seconds

    def _cycle_seconds(self, op: Instruction) -> float:
        cycles = int(op.find(r'"estimated_cycles":"(\d+)"') or 0)
        if cycles == _UNKNOWN_CYCLES:
            return self._matmul_seconds(op.callee("calls"))
        return cycles / self._tpu.chip.clock

    def _matmul_seconds(self, name: str) -> float:
        """Of a fusion that the compiler gives no figure for: its matmuls' work and their traffic."""
        chip, body, seconds = self._tpu.chip, self._module.computations.get(name, {}), 0.0
        for op in body.values():
            seconds += self._matmul_seconds(op.callee("calls"))
            if op.opcode == "convolution":
                arrays = [part.arrays[0] for part in (op, *map(body.__getitem__, op.operands))]
                products = math.sqrt(math.prod(math.prod(array.shape) for array in arrays))  # m·n·k
                seconds += 2 * products / (chip.flops * chip.matmul_share)
                seconds += sum(array.bytes for array in arrays) / chip.streaming_bandwidth
        return seconds

    def _wait_until(self, time: float) -> None:
        now = self._total.seconds
        shared = sum(max(0.0, min(time, end) - max(now, start)) for start, end in self._expert_spans)
        self._total += Price(waiting=max(0.0, time - now), expert_waiting=shared)

    def _collectives(self, op: Instruction, owner: Computation) -> list[tuple[Instruction, Computation]]:
        """The collectives that `op` is or holds, each with the computation that holds it."""
        if op.opcode.removesuffix("-start") in _COLLECTIVES:
            return [(op, owner)]
        inner = self._module.computations.get(op.callee("calls") or op.callee("to_apply"), {})
        return [found for part in inner.values() for found in self._collectives(part, inner)]

    def _conditional(self, branches: list[str]) -> Price:
        usual = [branch for branch in branches if not self._handles_overflow(branch)] or branches
        prices = {branch: self._inner(branch) for branch in usual}
        windowed = [
            b for b in usual if any(WINDOWED in op.attributes for op in self._module.computations[b].values())
        ]
        if len(windowed) == 1 and len(usual) == 2:
            local = prices.pop(windowed[0])
            return local * self._local_share + prices.popitem()[1] * (1 - self._local_share)
        return max(prices.values(), key=lambda p: p.seconds)

    def _inner(self, name: str) -> Price:
        return _Timeline(self._module, name, self._tpu, self._local_share).simulate()

    def _handles_overflow(self, branch: str) -> bool:
        """The experts' path for a load that is far from even, which the estimate leaves out."""
        ops = self._module.computations[branch].values()
        return any(op.opcode == "while" and op.find(r'op_name="[^"]*(overflow)') for op in ops)

    def _kernel_seconds(self, op: Instruction) -> float:
        if used := re.search(r"usually_(\d+)_rows_in_(\d+)_groups", op.attributes):
            arrays = [*op.arrays, *(self._body[name].arrays[0] for name in op.operands)]
            weights = next(array for array in arrays if len(array.shape) == 3)
            inputs, outputs = weights.shape[1:]
            return costs.grouped_seconds(
                self._tpu.chip, int(used[1]), int(used[2]), inputs, outputs, weights.bits // 8
            )
        phase = re.match(r"splash_m[hq]a_(fwd|dq|dkv)", op.name)
        if not phase:
            raise ValueError(f"There is no price for the Pallas kernel {op.name}. Add one to ops/costs.py.")
        operands = [self._body[name].arrays[0] for name in op.operands]
        rows = int(op.find(r"joins_(\d+)_rows") or 1)
        grid = operands[0].shape  # (1, blocks of queries, blocks of keys), less those outside a window.
        query = next(array for array in operands if array.is_float and len(array.shape) >= 3)
        *heads, tokens, head_dim = query.shape
        return costs.splash_seconds(
            self._tpu.chip,
            costs.SPLASH_MATMULS[phase[1]],
            rows * math.prod(heads),
            tokens // rows,
            head_dim,
            block=tokens // max(grid),
            reach=min(grid[1:]),
        )


def _rendezvous(op: Instruction) -> str:
    """The name that a send shares with its receive."""
    return op.find(r'_xla_host_transfer_rendezvous="([^"]*)"') or ""


def _send_seconds(send: Instruction, tpu: Slice) -> float:
    """Of a collective between slices, which the hosts carry out as sends. All slices take part."""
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
