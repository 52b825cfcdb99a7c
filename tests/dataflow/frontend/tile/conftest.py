from functools import partial

import pytest

import corelane.tile as T

WAYS = {"serial": {"mapping": "serial", "target": "interpreter"}, "derived": {"target": "host"}}


@pytest.fixture(params=WAYS)
def jit(request):
    """`T.jit` for a program's plain meaning, and for what the whole compiler makes of it."""
    return partial(T.jit, **WAYS[request.param])


@pytest.fixture
def plainly():
    return partial(T.jit, **WAYS["serial"])
