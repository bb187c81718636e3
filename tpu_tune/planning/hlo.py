"""Reads the text of an optimized HLO module into computations and instructions, in scheduled order."""

import math
import re
from dataclasses import dataclass

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}(?:, execution_thread=\S+)?$", re.M | re.S)
_INSTRUCTION_START = re.compile(r"^  (?=(?:ROOT )?%\S+ = )", re.M)
_INSTRUCTION = re.compile(r"(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(,.*)?", re.S)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class HloArray:
    shape: tuple[int, ...]
    bits: int
    is_float: bool

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.bits / 8


@dataclass(frozen=True)
class Instruction:
    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def arrays(self) -> list[HloArray]:
        """The result, or each part of a tuple."""
        return [
            HloArray(
                tuple(int(size) for size in shape.split(",") if size),
                int(bits or 8),
                kind.startswith(("f", "bf")),
            )
            for kind, bits, shape in _ARRAY.findall(self.result)
        ]

    @property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.arrays)

    def find(self, pattern: str) -> str | None:
        """The first group of the pattern's first match in the attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def callee(self, role: str) -> str:
        """The computation that the attribute `role` names, or an empty string."""
        return self.find(rf"\b{role}=%([\w.-]+)") or ""

    def group_size(self, devices: int) -> int:
        """How many devices take part in one instance of this collective."""
        if listed := self.find(r"replica_groups=\{\{([\d,]+)\}"):
            return listed.count(",") + 1
        if iota := self.find(r"replica_groups=\[\d+,(\d+)\]<="):
            return int(iota)
        if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", self.attributes):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])  # 'x':(2)4 is a part of x, of size 4.
            return math.prod(int(part or sizes[axis]) for axis, part in axes)
        return devices


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class HloModule:
    computations: dict[str, Computation]
    entry: str

    def trips(self, loop: Instruction) -> int:
        """A loop's trip count. One that may stop early counts with its bound."""
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = self.computations[loop.callee("condition")]
        for test in condition.values():
            if test.opcode == "compare" and test.find(r"direction=(\w+)") == "LT":
                bound = condition[test.operands[1]]
                if bound.opcode == "constant":
                    return int(bound.arguments)
        raise ValueError(f"The loop {loop.name} has no constant bound, so it cannot be priced.")


def parse_module(text: str) -> HloModule:
    computations, entry = {}, None
    for is_entry, name, body in _COMPUTATION.findall(text):
        matches = (_INSTRUCTION.fullmatch(part.strip()) for part in _INSTRUCTION_START.split(body)[1:])
        computations[name] = {m[1]: Instruction(*m.groups(default="")) for m in matches if m}
        if is_entry:
            entry = name
    if entry is None:
        raise ValueError("This is not the text of an HLO module: it has no ENTRY computation.")
    return HloModule(computations, entry)
