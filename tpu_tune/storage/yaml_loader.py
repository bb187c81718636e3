"""PyYAML's safe loader, with the limits and checks that a file from anyone needs."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

MOST_BYTES = 4 * 2**20
_MOST_VALUES = 50_000
_MOST_LEVELS = 20
_LONGEST_NUMBER = 100


class BoundedLoader(yaml.SafeLoader):
    """Safe YAML of a bounded size that refuses a repeated key, where PyYAML would keep the last one."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        start = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _MOST_LEVELS:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=start)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node and node.end_mark is None:  # Its list or mapping has not ended yet.
            raise yaml.MarkedYAMLError(problem="an alias is inside its own anchor", problem_mark=start)
        # An alias counts as all that it stands for: ten short lines of them can stand for billions of values.
        added = _descendants(node) if is_alias else [node]
        for counted in added:
            self._count(counted, start)
        return node

    def _count(self, node: Any, start: yaml.Mark) -> None:
        length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if length > _LONGEST_NUMBER and node.tag.endswith((":int", ":float")):
            raise yaml.MarkedYAMLError(problem="the number is too long", problem_mark=start)
        self._values += 1
        self._characters += length
        if self._values > _MOST_VALUES or self._characters > MOST_BYTES:
            most = f"{_MOST_VALUES:,} values or {MOST_BYTES >> 20} MiB"
            problem = f"with any aliases written out, the file holds over {most}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # As PyYAML fails on `!!bool maybe`.
            problem = f"the value is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _descendants(node: Any) -> Iterator[yaml.Node]:
    """`node` and all that it holds."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]


# YAML 1.1 reads 0100 as 64, 1:30 as 90 and 2026-01-31 as a date. Here they stay text.
BoundedLoader.yaml_implicit_resolvers = {
    first: [
        (tag, re.compile(r"[-+]?(0|[1-9][0-9_]*)$") if tag.endswith(":int") else pattern)
        for tag, pattern in resolvers
        if not tag.endswith(":timestamp")
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
