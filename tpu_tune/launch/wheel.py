"""Builds a wheel from the installed tpu-tune, so that the workers run the same code, and pins its needs."""

import base64
import hashlib
import importlib.metadata
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tpu_tune.errors import UserError

_PACKAGE = Path(__file__).parent.parent
_WHEEL = "Wheel-Version: 1.0\nGenerator: tpu-tune\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _installed() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution("tpu-tune")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            "launch sends the installed tpu-tune, and there is none. Run: pip install ."
        ) from None


def write_wheel(folder: Path) -> Path:
    installed = _installed()
    roots = {"tpu_tune": _PACKAGE}
    if not (_PACKAGE / "layouts").is_dir():  # A checkout holds them beside the package.
        roots["tpu_tune/layouts"] = _PACKAGE.parent / "layouts"
    files = {
        f"{name}/{file.relative_to(root).as_posix()}": file.read_bytes()
        for name, root in roots.items()
        for file in sorted(root.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    info = f"tpu_tune-{installed.version}.dist-info"
    files |= {
        f"{info}/{name}": (installed.read_text(name) or "").encode()
        for name in ("METADATA", "entry_points.txt")
    }
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = folder / f"tpu_tune-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def requirements(wheel: str, extras: Sequence[str]) -> str:
    """A requirements file that pins the wheel's direct dependencies to the versions installed here."""
    names = [re.split(r"[^\w.-]", need)[0] for need in _installed().requires or () if "extra ==" not in need]
    pins = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names]
    return "\n".join([f"{wheel}[{','.join(extras)}]", *pins, ""])
