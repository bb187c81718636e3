"""Checked layouts for any Keras 3 model, to use with `ModelParallel` and the model's own `fit`."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import keras

from tpu_tune.console.display import say, warn
from tpu_tune.errors import UserError
from tpu_tune.sharding.layout import Layout, Variable
from tpu_tune.sharding.mesh import axis_names, require_jax_backend
from tpu_tune.sharding.resolve import resolve
from tpu_tune.sharding.rules import LayoutSource, Rules, read_rules

ModelBuilder: TypeAlias = Callable[[], keras.Model] | keras.Model

_ADAPTER = re.compile(r"(.*/)?lora_(kernel|embeddings)_([ab])")
_LONG_PATHS = (
    "decoder_block_27/attention/attention_output/lora_kernel_a",
    "transformer_layer_31/sparse_moe_block/experts/expert_feedforward_intermediate_dense",
)


def layout_map(
    device_mesh: keras.distribution.DeviceMesh,
    layout: LayoutSource = "default",
    build: ModelBuilder | None = None,
) -> keras.distribution.LayoutMap:
    """A `LayoutMap` from a shipped layout's name, a YAML file, or a mapping of regex to axes.

    With `build`, a function that returns the built model, the map is checked against that model and
    fitted to it: Keras's LoRA adapters follow their kernels, and a layout with `adapt: true` falls back
    where a dimension does not divide. No weights are allocated.
    """
    require_jax_backend()
    rules = read_rules(layout)
    if build is None:
        rules.require_fast_match(_likely_paths(rules))
        unchecked = dataclasses.replace(rules, axes={**rules.axes, **rules.unchecked}).layout_map(device_mesh)
        if rules.unchecked:
            say(
                f"Layout {rules.name} splits only what divides in any model. Pass build= for its faster "
                "splits."
            )
        if not rules.named_axes.intersection(device_mesh.axis_names):
            warn(
                f"layout {rules.name} names none of the mesh's axes {tuple(device_mesh.axis_names)}, so "
                f"every variable is replicated. Call an axis {' or '.join(sorted(rules.named_axes))}."
            )
        return unchecked
    variables = _variables(build)
    rules.require_fast_match(v.path for v in variables)
    variables = [_tied_to_kernel(v, rules) for v in variables]
    resolved = resolve(rules, device_mesh, variables, for_keras=True)
    for note in resolved.warnings():
        say(note)
    return _as_layout_map(resolved, rules)


def check_layout(layout_map: keras.distribution.LayoutMap, build: ModelBuilder) -> Layout:
    """Checks `layout_map` against the model that `build` returns, and gives the table of its variables.

    Raises `UserError` with every problem found. No weights are allocated.
    """
    require_jax_backend()
    if not isinstance(layout_map, keras.distribution.LayoutMap):
        raise UserError("check_layout takes a keras.distribution.LayoutMap. Make one with layout_map().")
    rules = read_rules({pattern: layout_map[pattern].axes for pattern in layout_map})
    variables = _variables(build)
    rules.require_fast_match(v.path for v in variables)
    for pattern in rules.axes:
        matched = [v.path for v in variables if re.fullmatch(pattern, v.path)]
        adapters = [path for path in matched if _ADAPTER.fullmatch(path)]
        others = [path for path in matched if not _ADAPTER.fullmatch(path)]
        if adapters and others:
            raise UserError(
                f"Rule '{pattern}' matches the adapter {adapters[-1]} as well as {others[-1]}. "
                "End the rule with /kernel, or make the map with layout_map(mesh, rules, build)."
            )
    layout = resolve(rules, layout_map.device_mesh, variables, for_keras=True)
    for note in layout.warnings():
        say(note)
    return layout


def _likely_paths(rules: Rules) -> list[str]:
    """Paths to try the rules on without a model: KerasHub's, alone and after each rule's literal start."""
    starts = {
        re.split(r"[^\w/]", pattern.removeprefix("^"))[0] for pattern in (*rules.axes, *rules.unchecked)
    }
    return [start + path for start in sorted({"", *starts}) for path in _LONG_PATHS]


def _variables(build: ModelBuilder) -> list[Variable]:
    policy = keras.config.dtype_policy()

    def build_without_weights() -> keras.Model:
        keras.config.set_dtype_policy(policy)
        with keras.StatelessScope(initialize_variables=False):
            try:
                return build()
            except ValueError as error:
                if "stateless scope" not in str(error):
                    raise
                raise UserError(
                    "The function makes a variable from a value, as an optimizer does, and that needs real "
                    "weights. Do not compile in it: for KerasHub, return the backbone or pass compile=False."
                ) from error

    if isinstance(build, keras.Layer):
        model = build
    else:
        # Keras keeps uninitialized variables on a thread-local list, and would allocate them during the
        # next stateless call of any model. The list dies with this thread.
        with ThreadPoolExecutor(1) as thread:
            model = thread.submit(build_without_weights).result()
    if not isinstance(model, keras.Layer) or not model.weights:
        raise UserError(
            "The function must return a Keras model that has its variables. Start the model with "
            "keras.Input, or call its build method before returning it."
        )
    return [Variable(w.path, tuple(w.shape), w.dtype) for w in model.weights]


def _tied_to_kernel(variable: Variable, rules: Rules) -> Variable:
    """Ties one of Keras's adapters to its kernel, unless a rule is written for adapters."""
    match = _ADAPTER.fullmatch(variable.path)
    if not match:
        return variable
    kernel = f"{match[1] or ''}{match[2]}"
    if any(re.fullmatch(p, variable.path) and not re.fullmatch(p, kernel) for p in rules.axes):
        return variable
    # A is the kernel's shape with the rank in its last place; B is (rank, the kernel's last dimension).
    dimensions = (*range(len(variable.shape) - 1), None) if match[3] == "a" else (None, -1)
    return dataclasses.replace(variable, follows=(kernel, dimensions))


def _as_layout_map(layout: Layout, rules: Rules) -> keras.distribution.LayoutMap:
    """A map that gives `layout` in Keras. Rules stay as written wherever they need no change."""
    adapters = [p.variable.path for p in layout.placements if p.variable.follows]
    changed = {p.rule for p in layout.placements if p.fallback}
    changed |= {rule for rule in rules.axes if any(re.fullmatch(rule, path) for path in adapters)}
    axes: dict[str, Sequence[str | None]] = {}
    for p in layout.placements:
        if p.rule and p.rule not in changed:
            axes[p.rule] = rules.axes[p.rule]
        elif p.rule or p.variable.follows:
            axes[re.escape(p.variable.path)] = [next(iter(axis_names(a)), None) for a in p.axes]
    return read_rules(axes).layout_map(layout.mesh)
