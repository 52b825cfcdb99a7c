"""Producers that use the freedom which DLPack gives them, or that break its rules."""

import ctypes

import numpy as np
import pytest

import corelane as cl
from corelane.runtime.memory.dlpack import _pointer, _Versioned


@cl.kernel(grid=(1, 1))
def double(x, out):
    @cl.compute
    def write():
        for i in cl.parallel(x.shape[0]):
            out[i] = x[i] * 2


class Producer:
    def __init__(self, array):
        self.array = array


class CopiesIfAllowed(Producer):
    def __dlpack__(self, *, max_version=None, copy=None):
        return self.array.__dlpack__(max_version=max_version, copy=copy is not False)


class Unversioned(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class IgnoresTheRequest(Producer):
    def __dlpack__(self, *, max_version=None, copy=None):
        return self.array.__dlpack__(max_version=max_version, copy=True)


class KnowsNoRequest(Producer):
    def __dlpack__(self, *, max_version=None):
        return self.array.__dlpack__(max_version=max_version, copy=True)


class MustCopy(Producer):
    def __dlpack__(self, *, max_version=None, copy=None):
        if copy is False:
            raise BufferError("it cannot be shared")
        return self.array.copy().__dlpack__()  # with no flag to say so


def arrays():
    return np.arange(4, dtype=np.float32), np.full(4, np.nan, np.float32)


@pytest.mark.parametrize("producer", [CopiesIfAllowed, Unversioned])
def test_a_producer_that_can_share_is_written_in_place(producer):
    x, out = arrays()
    double(producer(x), producer(out))
    assert out.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("producer", [IgnoresTheRequest, KnowsNoRequest, MustCopy])
def test_a_copy_is_read_and_never_written(producer):
    x, out = arrays()
    double(producer(x), Unversioned(out))
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(cl.ArgumentError, match=f"(?s)^{__file__}.*`out`.*copy"):
        double(producer(x), producer(out))


def edited(edit):
    class Edited(Producer):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__(**options)
            return edit(capsule, _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))) or capsule

    return Edited


def of_version(*version):
    return edited(lambda capsule, export: setattr(export, "version", (ctypes.c_uint32 * 2)(*version)))


@pytest.mark.parametrize(
    ("producer", "words"),
    [
        (of_version(2, 0), "version 2 of DLPack"),
        (edited(lambda capsule, export: setattr(export.tensor, "data", None)), "null address"),
        (edited(lambda capsule, export: "a capsule"), "no DLPack capsule"),
    ],
)
def test_an_export_that_cannot_be_read_is_refused(producer, words):
    x, out = arrays()
    double(of_version(1, 99)(x), out)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(cl.ArgumentError, match=f"(?s)^{__file__}.*{words}"):
        double(producer(x), out)
