"""What installed packages say that they need, so that no advice installs a version that we exclude."""

import importlib.metadata

from packaging.requirements import Requirement


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def needs(package: str, extra: str = "") -> list[Requirement]:
    listed = importlib.metadata.requires(package) or () if installed_version(package) else ()
    return [n for n in map(Requirement, listed) if not n.marker or n.marker.evaluate({"extra": extra})]


def pip_for_tpu() -> str:
    """The command that brings jax with its own libtpu."""
    return f"pip install -U 'jax[tpu]{_allowed('jax')}'"


def pip_for_keras_hub() -> str:
    """The command that brings KerasHub without TensorFlow."""
    return f"pip install --no-deps 'keras-hub{_allowed('keras-hub')}'"


def _allowed(package: str) -> str:
    return "".join(str(need.specifier) for need in needs("tpu-tune", "keras-hub") if need.name == package)
