import ast
import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import tpu_tune

TOP_DOWN = [
    "cli",
    "api",
    "doctor",
    "launch",
    "reporting",
    "planning",
    "train",
    "objectives",
    "harness",
    "generation",
    "checkpoints",
    "families",
    "model",
    "moe",
    "ops",
    "sharding",
    "data",
    "config",
    "storage",
    "compat",
    "console",
]


def imports():
    """For each module, as a tuple of names, the others that it imports anywhere."""
    package, graph = Path(tpu_tune.__file__).parent, {}
    files = {path.relative_to(package).with_suffix("").parts: path for path in package.rglob("*.py")}
    files = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}
    for module, path in files.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                top, *name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                if top == "tpu_tune":
                    graph[module].add(tuple(name if tuple(name) in files else name[:-1]))
    return graph


def test_a_folder_imports_only_from_those_below_it():
    def depth(module):
        """The package itself stands between the command line and the API, and its own modules below all."""
        return 0.5 if not module else TOP_DOWN.index(module[0]) if module[0] in TOP_DOWN else len(TOP_DOWN)

    graph = imports()
    graph.pop(("errors",))  # It spells its messages with `console`, and everything raises its error.
    assert {module[0] for module in graph if len(module) > 1} == set(TOP_DOWN)
    assert not [(module, used) for module in graph for used in graph[module] if depth(used) < depth(module)]


def test_no_modules_import_each_other_in_a_circle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in Path(tpu_tune.__file__).parent.rglob("*.py"))
    names = [node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_help_and_data_import_nothing_heavy():
    code = (
        "import sys, tpu_tune.data.batching.batches, tpu_tune.cli.main as cli; cli.main(['train', '--help']);"
        "print([m for m in ('jax', 'keras', 'transformers', 'torch', 'tensorflow') if m in sys.modules])"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--lora-rank" in out
    assert out.endswith("[]\n")
