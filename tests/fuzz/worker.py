"""Running cases in a child process, so that a crash or a hang is a finding and not the end of the run."""

import faulthandler
import multiprocessing
import signal
import traceback
import warnings
from typing import NamedTuple


class Unsuitable(Exception):
    """The oracle has no exact answer for this case."""


class Refused(Exception):
    """The program breaks a documented rule, and the compiler said so at one of its lines."""


class Failure(NamedTuple):
    kind: str  # "wrong answer", "crash", "hang", "unsuitable", "rightly refused", or an exception's class
    detail: str
    message: str = ""  # an exception's first line


def attempt(case, settings):
    """The case's failure, or None, in this process."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case.check(**settings)
    except Unsuitable as error:
        return Failure("unsuitable", str(error))
    except Refused as error:
        return Failure("rightly refused", str(error))
    except Exception as error:
        compared = isinstance(error, AssertionError) and str(error).lstrip().startswith(("Arrays are", "Not equal"))
        if compared:
            return Failure("wrong answer", str(error))
        detail = "".join(traceback.format_exception(error, limit=-6))
        return Failure(type(error).__name__, detail, str(error).partition("\n")[0])
    return None


def _serve(connection):
    faulthandler.enable()
    connection.send("ready")
    try:
        while True:
            connection.send(attempt(*connection.recv()))
    except (EOFError, KeyboardInterrupt):
        pass


class Worker:
    """One child at a time. It is replaced when it dies, overruns, or meets an error that may have spoilt a device."""

    def __init__(self, timeout):
        self.timeout, self._child, self._connection = timeout, None, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs,))
        self._child.start()
        theirs.close()
        self._connection.recv()

    def _stop(self, patience=5):
        """End the child, and give its exit code."""
        child, self._child = self._child, None
        if child is None:
            return None
        self._connection.close()
        child.join(patience)
        child.kill()
        child.join()
        return child.exitcode

    def run(self, case, settings):
        if self._child is None:
            self._start()
        try:
            self._connection.send((case, settings))
            if not self._connection.poll(self.timeout):
                self._stop(patience=0)
                return Failure("hang", f"no answer in {self.timeout} s")
            failure = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._stop()
            return Failure("crash", signal.Signals(-code).name if code < 0 else f"exit status {code}")
        if failure and failure.kind == "DeviceError":
            self._stop()
        return failure
