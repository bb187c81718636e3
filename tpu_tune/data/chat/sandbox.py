"""Runs a chat template as transformers does, within limits on its time and on the text that it builds.

Jinja's sandbox keeps a template from the system, but not from the processor or the memory. So the template's
own loops, calls and operators check the limits, which works in any thread.
"""

import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from tpu_tune.compat import private_apis
from tpu_tune.errors import UserError

SECONDS = 3
"""The CPU time for one rendering. Each hundred messages add a second."""
TEXT_LIMIT = 2**23
"""The most characters in one text."""

_TOTAL_LIMIT = 8 * TEXT_LIMIT
"""Characters that a rendering prints or puts in lists. A macro's text counts again where it is printed."""
_ITEM_COST = 16
"""An item of a list counts as this many characters, besides its own."""
_BITS_LIMIT = 2**12
_HUGE_PADDING = re.compile(r"%[-+ #.\d]{0,8}(\d{4}|\*)|\{[\w.\[\]!]*:[^{}]{0,8}(\d{4}|\{)")
_CONTAINERS = (list, tuple, dict)
_SEQUENCES = (str, bytes, list)


class TemplateLimitError(UserError):
    """The template is at fault and not the chat, so --skip-bad-rows does not apply."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The chat template {what}. Mend it, or give another --chat-template.")


class TemplateSandbox:
    def __init__(self, template: str) -> None:
        environment = private_apis.chat_template_environment()
        _add_checks(environment)
        _budget.start(SECONDS)  # Jinja works out constants while it compiles.
        tree = _LimitInserter().visit(environment.parse(template))
        self._template = environment.from_string(tree.set_environment(environment))

    def render(self, messages: Any, tools: Any, **names: Any) -> str:
        messages, tools = private_apis.chat_template_inputs(messages, tools)
        _budget.start(SECONDS + len(messages) // 100)
        return _bounded(self._template.render(messages=messages, tools=tools, documents=None, **names))


class _RenderBudget(threading.local):
    """The time and the characters that are left to this thread's rendering."""

    def start(self, seconds: float) -> None:
        self._characters, self._seconds = _TOTAL_LIMIT, seconds
        self._timed_from = time.monotonic() + 0.1
        self._end: float | None = None

    def check_time(self) -> None:
        """CPU time is fair on a busy machine, but slow to read, so the first 0.1 s do not read it."""
        if time.monotonic() < self._timed_from:
            return
        if self._end is None:
            self._end = time.thread_time() + self._seconds
        elif time.thread_time() > self._end:
            raise TemplateLimitError(f"takes over the limit of {self._seconds} seconds for one chat")

    def spend(self, characters: int) -> None:
        self._characters -= characters
        if self._characters < 0:
            raise _too_large()


_budget = _RenderBudget()


class _LimitInserter(NodeTransformer):
    """Adds checks to a template's syntax tree where Jinja has no hook: loops, output, `~` and literals."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered("_timed", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_filtered("_counted", part) for part in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _filtered("_bounded", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and not _is_target_or_constant(node):
            return _filtered("_counted", node)
        return node


def _is_target_or_constant(node: nodes.Node) -> bool:
    is_target = getattr(node, "ctx", "load") != "load"
    return is_target or all(isinstance(part, nodes.Const) for part in node.iter_child_nodes())


def _filtered(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _add_checks(environment: Any) -> None:
    """Makes the filters, operators and calls of `environment` check the limits."""
    del environment.globals["lipsum"]
    environment.filters = {name: _checked_filter(name, f) for name, f in environment.filters.items()}
    # A filter that takes the context is never worked out at compile time.
    environment.filters["_timed"] = jinja2.pass_context(lambda _, items: _timed(items))
    environment.filters["_counted"] = jinja2.pass_context(lambda _, value: _counted(value))
    environment.filters["_bounded"] = jinja2.pass_context(lambda _, value: _bounded(value))
    operators = {"+": _add, "*": _multiply, "**": _power, "%": _modulo}
    environment.intercepted_binops = frozenset(operators)
    environment.binop_table |= operators
    environment.call = functools.partial(_checked_call, environment.call)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes these its context first.

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _budget.check_time()
        subject, *others = args[skipped:]
        if name == "join":
            subject = list(subject)
        _check_growth(name, subject, [*others, *kwargs.values()])
        return _bounded(function(*args[:skipped], subject, *others, **kwargs))

    return checked


def _checked_call(call: Callable[..., Any], context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    _budget.check_time()
    method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
    subject = getattr(method, "__self__", None)
    if isinstance(subject, str | bytes | int):
        given = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
        if method.__name__ == "join" and args:
            args = (list(args[0]),)
            _check_growth("join", args[0], [subject])
        else:
            _check_growth(method.__name__, subject, [*args, *given])
    result = call(context, function, *args, **kwargs)
    return _counted(result) if isinstance(result, dict) and subject is None else _bounded(result)


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses, before it runs, a filter or method that would pad or repeat a text beyond the limit."""
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
        _budget.spend(max((abs(a) for a in arguments if isinstance(a, int)), default=0) * _ITEM_COST)
    elif name in ("indent", "expandtabs", "tojson", "wordwrap", "round", "translate") and arguments:
        widest = max(abs(a) if isinstance(a, int) else len(str(a)) for a in arguments)
        _require_within_limit(len(str(subject)) * widest // _ITEM_COST)
    elif name == "join" and arguments:
        _require_within_limit(len(subject) * len(str(arguments[0])))
    elif name == "replace" and len(arguments) > 1:
        _require_within_limit(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    elif name in ("format", "format_map"):
        format_string = str(subject)
        if _HUGE_PADDING.search(format_string):
            raise _too_large()
        widest = max((len(str(a)) for a in arguments), default=0)
        _require_within_limit((format_string.count("{") + format_string.count("%")) * widest)


def _add(left: Any, right: Any) -> Any:
    total = left + right
    if isinstance(total, _CONTAINERS):
        _counted(min(left, right, key=len))  # Appending to a long list stays cheap, and doubling does not.
    return _bounded(total)


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _require_within_limit(left.bit_length() + right.bit_length(), _BITS_LIMIT)
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, Sized) and isinstance(times, int):
            _require_within_limit(len(str(repeated)) * times)
    return _counted(left * right)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _require_within_limit(base.bit_length() * exponent, _BITS_LIMIT)
    return base**exponent


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str | bytes):
        _check_growth("format", left, list(right) if isinstance(right, tuple) else [right])
    return left % right


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.check_time()
        yield item


def _counted(value: Any) -> Any:
    """Charges `value` to the budget. A text counts each time that a list holds it, as it would be printed."""
    if isinstance(value, str):
        _budget.spend(len(value))
    elif isinstance(value, _CONTAINERS):
        _budget.spend(len(value) * _ITEM_COST)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _counted(item)
    return value


def _bounded(value: Any) -> Any:
    """`value`, unless it is too long."""
    if isinstance(value, _SEQUENCES) and len(value) > TEXT_LIMIT:
        raise _too_large()
    return value


def _require_within_limit(size: int, limit: int = TEXT_LIMIT) -> None:
    if size > limit:
        raise _too_large()


def _too_large() -> TemplateLimitError:
    return TemplateLimitError(f"builds a value over the limit of {TEXT_LIMIT:,} characters")
