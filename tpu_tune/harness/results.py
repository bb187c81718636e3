"""The harness's results as plain values, and as a table."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

from tpu_tune.console.tables import Table

Scores = dict[str, dict[str, Any]]
"""By task or group. A key with a comma is the harness's own, METRIC,FILTER or METRIC_stderr,FILTER."""


def scores_by_task(results: dict[str, Any]) -> Scores:
    """From what `lm_eval.evaluate` returns. The tasks' configs stay out, since they may hold a token."""
    scores = {}
    for name, values in results["results"].items():
        scores[name] = {key: _plain(value) for key, value in values.items() if "," in key} | {
            "examples": values.get("sample_len"),
            "num_fewshot": results["n-shot"].get(name),
            "version": results["versions"].get(name),
        }
        if name in results["group_subtasks"]:
            scores[name]["members"] = results["group_subtasks"][name]
    return scores


def scores_table(result: dict[str, Any]) -> Table:
    """Of what `evaluate` returns."""
    scores: Scores = result["tasks"]
    members = {member for values in scores.values() for member in values.get("members", ())}
    rows = [row for name in scores if name not in members for row in _rows(scores, name, depth=0)]
    prompts = "through the chat template" if result["chat"] else "as plain text"
    return Table(
        f"lm-evaluation-harness {result['lm_eval_version']}, with prompts {prompts}",
        ["Task", "Examples", "Shots", "Metric", "Filter", "Value", "Std. error"],
        rows,
    )


def _rows(scores: Scores, name: str, depth: int) -> Iterator[list[str]]:
    values = scores[name]
    lead = ["  " * depth + name, _cell(values["examples"], ","), _cell(values["num_fewshot"], "")]
    keys = [key.split(",", 1) for key in values if "," in key and "_stderr," not in key]
    if not keys:
        yield [*lead, "", "", "", ""]
    for metric, filter_name in keys:
        value, error = values[f"{metric},{filter_name}"], values.get(f"{metric}_stderr,{filter_name}")
        shown_filter = "" if filter_name == "none" else filter_name
        yield [*lead, metric, shown_filter, _cell(value, ".4f") or "none", _cell(error, ".4f")]
        lead = ["", "", ""]
    for member in values.get("members", ()):
        yield from _rows(scores, member, depth + 1)


def _cell(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    return format(value, number_format) if isinstance(value, numbers.Real) else str(value)


def _plain(value: Any) -> Any:
    """What JSON can hold. None stands for a value that is missing or not finite."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    return None if value in (None, "N/A") else str(value)
