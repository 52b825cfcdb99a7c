"""A device in a child process. A simulator that meets an error ends its process, and that must not be the user's."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from corelane.codegen.tensix.chips import Chip
from corelane.dataflow.errors import ArgumentError, DeviceError, Error
from corelane.runtime.targets.tensix.devices import DEVICES, Place
from corelane.runtime.targets.tensix.resets import Request

_CLOSING_SECONDS = 10
_COST_MODEL = "TT_SIM_COST_MODEL"
_ON = ("1", "true", "yes", "on")  # as wolfpine reads it
_SETTINGS = ("TT_METAL_SIMULATOR", _COST_MODEL)


def chosen_device(chip: Chip) -> str:
    name = os.environ.get(chip.variable) or ("libttsim" if os.environ.get("TT_METAL_SIMULATOR") else "wolfpine")
    if name not in DEVICES:
        raise ArgumentError(f"{chip.variable} names no device: {name!r}", hint=f"Use one of {', '.join(DEVICES)}.")
    return name


class Connection:
    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self.name, self.stride, self.owner = name, DEVICES[name].stride, os.getpid()
        self.patience = DEVICES[name].patience
        self.has_only_grid = name == "wolfpine"  # the others have one whole chip a process
        self.counts_cycles = name == "wolfpine" and environment.get(_COST_MODEL, "").strip().lower() in _ON
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        self._child = subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )

    def __call__(self, requests: Sequence[Request]) -> list[Any]:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(requests, self._child.stdin)
            self._child.stdin.flush()
            reply: list[Any] | Error = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._child.wait()
            self._log.seek(0)
            said = "\n".join(self._log.read().decode(errors="replace").splitlines()[-6:])
            raise DeviceError(f"{self.name} stopped with status {status}\n{said}".rstrip()) from None
        if isinstance(reply, Error):
            raise reply
        return reply

    @property
    def is_open(self) -> bool:
        return self.owner == os.getpid() and self._child.poll() is None

    def close(self) -> None:
        if self.owner == os.getpid():
            if self.name == "umd":  # at the end of its input, the child stops the cores and gives up the card
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self._child.communicate(timeout=_CLOSING_SECONDS)
            self._child.kill()
            with contextlib.suppress(OSError, ValueError):
                self._child.communicate()
            self._log.close()


_lock = threading.Lock()
_open: dict[tuple[object, ...], Connection] = {}


@atexit.register
def disconnect() -> None:
    while _open:
        _open.popitem()[1].close()


@contextlib.contextmanager
def connected(
    chip: Chip, grid: tuple[int, int], kept: Sequence[tuple[Place, int, int]] = (), timed: bool = False
) -> Iterator[Connection]:
    """The device, for one kernel. After a failure its state is unknown, so the next kernel gets a new one.

    A simulator that is made anew for another grid keeps the `kept` ranges of its memories.
    """
    name = chosen_device(chip)
    environment = {_COST_MODEL: "1", **os.environ} if timed and name == "wolfpine" else os.environ
    key = name, chip.title, os.getpid(), *map(environment.get, _SETTINGS)
    with _lock:
        try:
            if key not in _open or not _open[key].is_open:
                disconnect()
                _open[key] = Connection(name, environment)
            _open[key]([("open", name, chip, grid, kept)])
            yield _open[key]
        except BaseException:
            disconnect()
            raise


def serve() -> None:
    """The child's main loop. What a device prints goes to the log."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it here too, but the parent decides what follows
    device: Any = None
    made = None
    with open(0, "rb") as requests, contextlib.ExitStack() as closing:
        while requests.peek(1):
            reply: Any = []
            try:
                for method, *arguments in pickle.load(requests):
                    if method != "open":
                        reply.append(getattr(device, method)(*arguments))
                        continue
                    name, chip, grid, kept = arguments
                    if device is None or (name == "wolfpine" and made != (chip, grid)):
                        contents = [(place, at, device.read(place, at, size)) for place, at, size in kept if device]
                        closing.close()
                        device, made = (
                            closing.enter_context(contextlib.closing(DEVICES[name](chip, grid))),
                            (chip, grid),
                        )
                        for piece in contents:
                            device.write(*piece)
                    device.admit(chip, grid)
            except Error as error:
                reply = type(error)(str(error))
            except Exception as error:
                reply = DeviceError(f"the device failed: {type(error).__name__}: {error}")
            pickle.dump(reply, replies)
            replies.flush()
