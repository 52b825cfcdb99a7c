"""`tilelang.tvm`, which many scripts import and few use. There is no TVM here."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"`tvm.{name}` is not available: Corelane compiles tile programs without TVM")
