"""Checks a layout against a model's variables, and gives each its sharding. No weight is needed."""

import difflib
import functools
import math
import re
from collections.abc import Mapping, Sequence

import keras

from tpu_tune.errors import UserError
from tpu_tune.sharding.layout import Layout, Placement, Variable
from tpu_tune.sharding.mesh import Axes, axis_names, axis_size
from tpu_tune.sharding.rules import Rules, UnknownAxis

_MOST_LISTED = 8


def resolve(
    rules: Rules,
    mesh: keras.distribution.DeviceMesh,
    variables: Sequence[Variable],
    *,
    for_keras: bool = False,
    is_pipelined: bool = False,
) -> Layout:
    """Places `variables`, or raises one error that lists every problem of the layout.

    `for_keras` keeps a fallback to one axis for each dimension, which is all that a `TensorLayout` takes.
    Otherwise `seq` and `stage` join `fsdp`, but a pipeline's `stage` splits the layers.
    """
    rules.require_fast_match(name for variable in variables for name in variable.names)
    try:
        layout_map = rules.layout_map(mesh)
    except UnknownAxis as error:
        caught = [v.path for v in variables if _matches(error.pattern, v)]
        raise UserError(f"{error} The rule is for {caught[0] if caught else 'no variable'}.") from None
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    problems: list[str] = []
    used: set[str] = set()
    placed: dict[str, Placement] = {}
    for variable in variables:
        if variable.follows:
            continue
        patterns = [p for p in layout_map if _matches(p, variable)]
        used.update(patterns)
        try:
            place = _place(variable, patterns, layout_map, sizes, rules, for_keras)
            if not for_keras:
                place = _add_implied_axes(place, rules.axes.get(place.rule or "", ()), sizes, is_pipelined)
            placed[variable.path] = place
        except UserError as error:
            problems.append(str(error))
    unused = [pattern for pattern in layout_map if pattern not in used]
    # With `adapt`, rules may go unused, unless all do.
    dead = [] if rules.adapt and used else unused
    if problems or dead:
        count = len(problems) + len(dead)
        problems += [_dead_rule(pattern, variables) for pattern in dead[:_MOST_LISTED]]
        listed = "".join(f"\n  - {problem}" for problem in problems[:_MOST_LISTED])
        more = f"\n  ... and {count - _MOST_LISTED} more" if count > _MOST_LISTED else ""
        raise UserError(f"Layout {rules.name} does not fit this model:{listed}{more}")
    placements = [_follow(v, placed, sizes) if v.follows else placed[v.path] for v in variables]
    return Layout(rules, mesh, tuple(placements), tuple(unused))


@functools.lru_cache(4096)  # A plan resolves the same rules on hundreds of meshes.
def _matches(pattern: str, variable: Variable) -> bool:
    return any(re.fullmatch(pattern, name) for name in variable.names)


@functools.lru_cache(4096)
def _matches_all_layers(pattern: str, variable: Variable) -> bool:
    path, *numbered = variable.names
    return bool(re.fullmatch(pattern, path)) or all(re.fullmatch(pattern, name) for name in numbered)


def _place(
    variable: Variable,
    patterns: Sequence[str],
    layout_map: keras.distribution.LayoutMap,
    sizes: Mapping[str, int],
    rules: Rules,
    for_keras: bool,
) -> Placement:
    if not patterns:
        return Placement(variable, None, (None,) * len(variable.shape))
    path, pattern = variable.path, patterns[0]
    if len(patterns) > 1:
        raise UserError(f"rules '{pattern}' and '{patterns[1]}' both match {path}. Narrow one of them.")
    if not _matches_all_layers(pattern, variable):
        raise UserError(
            f"rule '{pattern}' matches {path} in some layers only. The layers are stacked in one variable "
            "and run as one loop, so they share a rule: write decoder_block.* for the number."
        )
    axes = tuple(layout_map[pattern].axes)
    shape = variable.shape[1:] if variable.stacked else variable.shape
    if len(axes) != len(shape):
        raise UserError(
            f"rule '{pattern}' has {len(axes)} axes, but {path} has the {len(shape)} dimensions {shape}. "
            f"Give one axis or {rules.null} for each."
        )
    for axis in axes:
        if axis is not None and axes.count(axis) > 1:
            raise UserError(f"rule '{pattern}' splits two dimensions of {path} over '{axis}'. Keep one.")
    indivisible = [d for d, axis in enumerate(axes) if shape[d] % axis_size(sizes, axis)]
    if indivisible and not rules.adapt:
        dimension = indivisible[0]
        axis = axes[dimension]
        fix = "Split another dimension, change the mesh, or put 'adapt: true' in the layout."
        if rules.is_mapping:
            fix = "Split another dimension, or change the mesh."
        raise UserError(
            f"rule '{pattern}' splits dimension {dimension} of {path} {shape} over {axis}={sizes[axis]}, "
            f"which does not divide {shape[dimension]}. {fix}"
        )
    fitted, fallback = _adapt(axes, shape, indivisible, sizes, for_keras)
    return Placement(variable, pattern, (None, *fitted) if variable.stacked else fitted, fallback)


def _adapt(
    axes: tuple[str | None, ...],
    shape: tuple[int, ...],
    indivisible: Sequence[int],
    sizes: Mapping[str, int],
    for_keras: bool,
) -> tuple[tuple[Axes, ...], str | None]:
    """Moves each axis that does not divide its dimension to the largest one that it does, if any."""
    names = [
        () if d in indivisible or axis_size(sizes, a) == 1 else axis_names(a) for d, a in enumerate(axes)
    ]
    notes = []
    for dimension in indivisible:
        axis = str(axes[dimension])
        candidates = [d for d in range(len(shape)) if shape[d] % axis_size(sizes, (*names[d], axis)) == 0]
        candidates = [d for d in candidates if not (for_keras and names[d])]
        outcome = "it is not split over that axis"
        if candidates:
            chosen = max(candidates, key=lambda d: (not names[d], shape[d]))
            names[chosen] += (axis,)
            outcome = f"it splits the dimension of {shape[chosen]} instead"
        notes.append(f"{axis}={sizes[axis]} does not divide {shape[dimension]}, so {outcome}")
    return tuple(map(_as_axes, names)), "; ".join(notes) or None


def _as_axes(names: tuple[str, ...]) -> Axes:
    if not names:
        return None
    return names[0] if len(names) == 1 else names


def _add_implied_axes(
    place: Placement, asked: tuple[str | None, ...], sizes: Mapping[str, int], is_pipelined: bool
) -> Placement:
    """Adds `seq` and `stage`, which rules need not name. `asked` is what the variable's rule does name."""
    variable, axes, notes = place.variable, list(place.axes), [place.fallback]
    splits_layers = is_pipelined and variable.stacked
    if splits_layers and "stage" in asked:
        raise UserError(f"rule '{place.rule}' names stage, which splits the layers. Write fsdp instead.")
    for axis in ("seq",) if splits_layers else ("stage", "seq"):
        if sizes.get(axis, 1) == 1 or axis in asked or "fsdp" not in asked:
            continue
        d = asked.index("fsdp") + (1 if variable.stacked else 0)
        joined = (axis, *axis_names(axes[d])) if axis == "stage" else (*axis_names(axes[d]), axis)
        if variable.shape[d] % axis_size(sizes, joined):
            notes.append(
                f"{'×'.join(joined)} does not divide {variable.shape[d]}, so {axis} does not split it"
            )
        else:
            axes[d] = _as_axes(joined)
    if splits_layers:
        axes[0] = "stage"
    return Placement(variable, place.rule, tuple(axes), "; ".join(filter(None, notes)) or None)


def _follow(variable: Variable, placed: Mapping[str, Placement], sizes: Mapping[str, int]) -> Placement:
    assert variable.follows
    path, dimensions = variable.follows
    axes = tuple(None if d is None else placed[path].axes[d] for d in dimensions)
    # A kernel's scales are fewer than its rows, so its axis may not divide them.
    fitting = (
        None if size % axis_size(sizes, a) else a for size, a in zip(variable.shape, axes, strict=True)
    )
    return Placement(variable, None, tuple(fitting))


def _dead_rule(pattern: str, variables: Sequence[Variable]) -> str:
    start = f"rule '{pattern}' matches no variable"
    if adapter := next((v for v in variables if v.follows and re.fullmatch(pattern, v.path)), None):
        return f"{start} but the adapter {adapter.path}, and adapters follow their kernel. Remove it."
    paths = [v.path for v in variables if not v.follows]
    if partly := next((path for path in paths if re.search(pattern, path)), None):
        return f"{start}: a rule must match the whole path, as in {partly}. Add .* where it stops short."
    by_size = [v.path for v in sorted(variables, key=lambda v: -math.prod(v.shape))]
    nearest = (difflib.get_close_matches(pattern, paths, n=1, cutoff=0.3) or by_size)[0]
    return f"{start}; the nearest is {nearest}. Correct the rule or remove it."
