"""`make test` takes one case of a matrix, and `make test-slow` the rest."""

import functools

import pytest

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
long = functools.partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.long])
