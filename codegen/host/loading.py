"""An object file to callable code. A kernel that comes from the disk cache needs nothing else of the back end."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.records import ENTRY, POOL, POOL_BYTES
from corelane.codegen.llvm import builder as llvm

_SERVICES = ("corelane_poll", "corelane_wake", "corelane_fault", "corelane_log", "corelane_post")
_PYTHON_CALLS = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")


class LoadedCode:
    """An object file in executable memory, which is freed with this."""

    def __init__(self, image: bytes, cpu: Cpu, imports: Mapping[str, int]) -> None:
        binding = llvm.binding()
        with llvm.LOCK:
            for name, address in imports.items():
                binding.add_symbol(name, address)
            machine = cpu.machine()
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(image))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with llvm.LOCK:
            return int(self._engine.get_global_value_address(name))


class Scheduler(LoadedCode):
    """It is never freed, since the pool's threads run its code until the process ends."""

    def __init__(self, image: bytes, cpu: Cpu) -> None:
        python = {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _PYTHON_CALLS}
        super().__init__(image, cpu, {name: address or 0 for name, address in python.items()})
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        # Its four arguments are pointers. They go undeclared, which spares ctypes a conversion for each.
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int64)(self.address(ENTRY))
        self._services, pool = {name: self.address(name) for name in _SERVICES}, self.address(POOL)
        os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, POOL_BYTES))  # a child has no threads

    def load(self, image: bytes, cpu: Cpu) -> LoadedCode:
        return LoadedCode(image, cpu, self._services)
