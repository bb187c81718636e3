"""Checks a layout against a model's variables, and gives each its place. No weight is needed."""

import difflib
import functools
import math
import re
from collections.abc import Mapping, Sequence

import keras

from tpu_tune.errors import UserError
from tpu_tune.sharding.mesh import Axes, axis_names, axis_size
from tpu_tune.sharding.placement import Layout, Placement, Variable
from tpu_tune.sharding.rules import Rules, UnknownAxis

_LISTED = 8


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
    Otherwise `seq` and `stage` join `fsdp`, but a pipeline's `stage` splits the blocks.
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
                place = _spread(place, rules.axes.get(place.rule or "", ()), sizes, is_pipelined)
            placed[variable.path] = place
        except UserError as error:
            problems.append(str(error))
    unused = [pattern for pattern in layout_map if pattern not in used]
    dead = [] if rules.adapt and used else unused
    if problems or dead:
        count = len(problems) + len(dead)
        problems += [_dead_rule(pattern, variables) for pattern in dead[:_LISTED]]
        listed = "".join(f"\n  - {problem}" for problem in problems[:_LISTED])
        more = f"\n  ... and {count - _LISTED} more" if count > _LISTED else ""
        raise UserError(f"Layout {rules.name} does not fit this model:{listed}{more}")
    placements = [_follow(v, placed, sizes) if v.follows else placed[v.path] for v in variables]
    return Layout(rules, mesh, tuple(placements), tuple(unused))


@functools.lru_cache(4096)  # A plan resolves the same rules on hundreds of meshes.
def _matches(pattern: str, variable: Variable) -> bool:
    return any(re.fullmatch(pattern, name) for name in variable.names)


@functools.lru_cache(4096)
def _matches_all_blocks(pattern: str, variable: Variable) -> bool:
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
    if not _matches_all_blocks(pattern, variable):
        raise UserError(
            f"rule '{pattern}' matches {path} in some blocks only. The blocks are stacked in one variable "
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
    misfits = [d for d, axis in enumerate(axes) if shape[d] % axis_size(sizes, axis)]
    if misfits and not rules.adapt:
        axis = axes[misfits[0]]
        fix = "Split another dimension, change the mesh, or put 'adapt: true' in the layout."
        if rules.is_mapping:
            fix = "Split another dimension, or change the mesh."
        raise UserError(
            f"rule '{pattern}' splits dimension {misfits[0]} of {path} {shape} over {axis}={sizes[axis]}, "
            f"which does not divide {shape[misfits[0]]}. {fix}"
        )
    fitted, fallback = _adapt(axes, shape, misfits, sizes, for_keras)
    return Placement(variable, pattern, (None, *fitted) if variable.stacked else fitted, fallback)


def _adapt(
    axes: tuple[str | None, ...],
    shape: tuple[int, ...],
    misfits: Sequence[int],
    sizes: Mapping[str, int],
    for_keras: bool,
) -> tuple[tuple[Axes, ...], str | None]:
    """Moves each axis that does not divide its dimension to the largest one that it does, if any."""
    names = [() if d in misfits or axis_size(sizes, a) == 1 else axis_names(a) for d, a in enumerate(axes)]
    notes = []
    for misfit in misfits:
        axis = str(axes[misfit])
        homes = [d for d in range(len(shape)) if shape[d] % axis_size(sizes, (*names[d], axis)) == 0]
        homes = [d for d in homes if not (for_keras and names[d])]
        outcome = "it is not split over that axis"
        if homes:
            home = max(homes, key=lambda d: (not names[d], shape[d]))
            names[home] += (axis,)
            outcome = f"it splits the dimension of {shape[home]} instead"
        notes.append(f"{axis}={sizes[axis]} does not divide {shape[misfit]}, so {outcome}")
    return tuple(n[0] if len(n) == 1 else n or None for n in names), "; ".join(notes) or None


def _spread(
    place: Placement, asked: tuple[str | None, ...], sizes: Mapping[str, int], is_pipelined: bool
) -> Placement:
    """Adds the axes that rules need not name. `asked` is what the variable's rule does name."""
    variable, axes, notes = place.variable, list(place.axes), [place.fallback]
    splits_blocks = is_pipelined and variable.stacked
    if splits_blocks and "stage" in asked:
        raise UserError(f"rule '{place.rule}' names stage, which splits the blocks. Write fsdp instead.")
    for axis in ("seq",) if splits_blocks else ("stage", "seq"):
        if sizes.get(axis, 1) == 1 or axis in asked or "fsdp" not in asked:
            continue
        d = variable.stacked + asked.index("fsdp")
        wider = (axis, *axis_names(axes[d])) if axis == "stage" else (*axis_names(axes[d]), axis)
        if variable.shape[d] % axis_size(sizes, wider):
            notes.append(
                f"{'×'.join(wider)} does not divide {variable.shape[d]}, so {axis} does not split it"
            )
        else:
            axes[d] = wider if len(wider) > 1 else axis
    if splits_blocks:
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
