"""A disk with as little room as a test asks for."""

import shutil


def leave_free(monkeypatch, count):
    usage = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=count))
