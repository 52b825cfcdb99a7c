"""Compiling a job for a GPU, which need not be there."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache

from corelane.codegen.cuda.architecture import ARCHITECTURES, SM_80, SM_90A, Architecture
from corelane.codegen.cuda.compiler import generate
from corelane.codegen.cuda.plan import Context
from corelane.dataflow.errors import ArgumentError
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.cuda import devices, driver
from corelane.runtime.targets.registry import Job

_ABSENT = devices.Properties("NVIDIA H100", (9, 0), SM_90A.multiprocessors, SM_90A.shared_bytes, 50 << 20)
_TIMEOUT = 10


def default_gpu() -> devices.Properties:
    """An H100 stands in where there is none."""
    return gpu(devices.default_ordinal()) if driver.available() else _ABSENT


gpu = cache(devices.properties)


def _default_path() -> str:
    return os.environ.get("CORELANE_GPU") or "native"


def fingerprint() -> str:
    return repr((default_gpu()[1:], _default_path()))


def architecture(job: Job, properties: devices.Properties) -> Architecture:
    wanted = job.options.get("gpu", _default_path())
    if wanted not in ("native", "sm_80"):
        raise ArgumentError(f"`gpu` is 'native' or 'sm_80', not {wanted!r}")
    shared = properties.shared_bytes if wanted == "native" else min(properties.shared_bytes, SM_80.shared_bytes)
    kind = ARCHITECTURES.get(properties.capability, SM_80) if wanted == "native" else SM_80
    vectors = kind.vector_atomics and (not driver.available() or driver.takes_ptx_81())
    return replace(kind, vector_atomics=vectors, shared_bytes=shared, multiprocessors=properties.multiprocessors)


def timeout(job: Job) -> float:
    seconds = job.options.get("timeout", _TIMEOUT)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e6:
        raise ArgumentError(f"`timeout` is a number of seconds between 0 and a million, not {seconds!r}")
    return seconds


def context(job: Job, properties: devices.Properties) -> Context:
    """For tensors whose addresses and dynamic sizes turn out as they usually do."""
    return Context(job.kernel, architecture(job, properties), job.aliased, timeout=timeout(job))


def artifact(context: Context, listings: bool = False) -> Artifact:
    code = generate(context, listings)
    return Artifact(code.files, {"launches": code.launches, "architecture": repr(context.architecture)}, code.notes)
