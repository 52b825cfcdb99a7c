"""What a real chip asks of the code and a fresh simulator does not: an old state, time-outs, and ordered stores."""

import re
import struct

import numpy as np
import pytest
import stand_in_driver
from blockwise import blockwise, poisoned
from wormhole_harness import BF16, CHIP, HAS_LIBTTSIM, TARGET, error, normal

import corelane as cl
from corelane.codegen.tensix import chips, isa, noc, startup, threads
from corelane.runtime.targets.registry import TARGETS
from corelane.runtime.targets.tensix import board, devices, resets
from corelane.runtime.targets.tensix.connection import connected, disconnect

CONFIG = 0xFFEF0000
START_REGISTERS = {"wormhole": CONFIG + 4 * 158, "blackhole": 0xFFB12228}[TARGET]
pytestmark = pytest.mark.slow
X = normal(32, 32, dtype=BF16)


@pytest.fixture
def lasting_device(tmp_path, monkeypatch):
    """One whose state outlasts a kernel."""
    disconnect()
    if not HAS_LIBTTSIM:
        stand_in_driver.install(tmp_path, monkeypatch, TARGET)
    yield
    disconnect()


@pytest.fixture
def impatient(tmp_path, monkeypatch):
    """With a cache of its own, for code that a test has broken."""
    disconnect()
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    for device in devices.DEVICES.values():
        monkeypatch.setattr(device, "patience", (0, 0.0))
    yield
    disconnect()


def another_program(stores):
    """Run some stores on BRISC."""
    code = startup.boot_code(CHIP._replace(start_registers=tuple(stores)))
    with connected(CHIP, (1, 1)) as device:
        place, stop = CHIP.worker(0, 0), resets.reset(CHIP, (0, 0))
        device([stop, ("write", place, 0, code), ("advance", 16), resets.reset(CHIP, (0, 0), CHIP.harts[:1])])
        while device([("advance", 50), ("read", place, 0x16000, 4)])[1] != struct.pack("<I", 1):
            pass
        device([stop])


def product_error():
    return error(blockwise(lambda a: a @ a - 1, X, target=TARGET), X.astype(float) @ X.astype(float) - 1)


def move_the_starts():
    values = (0x20000, 0x20000, 0x20000, 7, 0x20000, 1)
    another_program([(0x20000, 0x6F), *((START_REGISTERS + 4 * n, value) for n, value in enumerate(values))])


def test_processors_start_in_our_code_wherever_the_last_program_pointed_them(lasting_device):
    move_the_starts()
    assert product_error() < 1e-2


def test_a_processor_that_never_starts_is_named(lasting_device, impatient, monkeypatch):
    move_the_starts()
    monkeypatch.setattr(board, "boot", lambda *_: None)
    with pytest.raises(cl.DeadlockError, match=r"\(math\) on core \(0, 0\) waits for its start(?s:.*)tt-smi -r"):
        product_error()


def test_the_last_programs_configuration_is_cleared(lasting_device):
    unit, maths_stream = CHIP.coprocessor, isa.PUSH + 0x10000
    relu, offset = (CONFIG + 4 * 2, 1 << 2), (CONFIG + 4 * (unit.unpackers[0] + 28), 64)
    fidelity_or_kept_banks = isa.setc16({"wormhole": 6, "blackhole": 7}[TARGET], 3)
    another_program([relu, offset, (maths_stream, fidelity_or_kept_banks)])
    assert product_error() < 1e-2


def test_a_request_that_is_never_answered_names_its_core_and_line(impatient, monkeypatch):
    @cl.kernel(grid=(1, 1), target=TARGET)
    def unanswered(x):
        @cl.datamovement
        def read():
            cl.copy(x, cl.empty(x.shape, x.dtype)).wait()

    monkeypatch.setattr(noc.Noc, "_request", lambda *_: None)
    expected = r"test_silicon.py:\d+: `read` \(brisc\) on core \(0, 0\) waits for NoC 0 to answer a read\n +cl.copy"
    with pytest.raises(cl.DeadlockError, match=expected):
        unanswered(X)


def test_a_stalled_tensix_unit_names_its_core_and_line(impatient, monkeypatch):
    def starved(a):
        return a @ a * 3

    issue = threads.Unpack.issue
    monkeypatch.setattr(threads.Unpack, "issue", lambda self, *ws: issue(self, *(w for w in ws if w >> 24 != 0x42)))
    with pytest.raises(cl.DeadlockError, match=r"\(math\) on core \(0, 0\) waits for the Tensix unit\n +return a @ a"):
        blockwise(starved, X, target=TARGET)


@pytest.mark.parametrize("chip", chips.CHIPS)
def test_a_narrow_store_is_loaded_back_from_its_own_first_byte(chip):
    """Only then does the processor keep the two in order, so that the NoC cannot read the old value."""

    @cl.kernel(grid=(1, 1), target=chip)
    def narrow(out):
        @cl.datamovement
        def write():
            out[1] = 3.0

    job = narrow.lower(poisoned(4, BF16)).compiled.job()
    listing = TARGETS[chip].build(job, listings=True).files["brisc.s"].decode()
    accesses = re.findall(r"^\t(s[bhw]|l[bhw]u?)\t\w+, (\S+)", listing, re.M)
    (store,) = (n for n, (operation, _) in enumerate(accesses) if operation == "sh")
    assert accesses[store + 1][0].startswith("l") and accesses[store + 1][1] == accesses[store][1]


def test_a_gather_whose_workers_poll_for_long():
    """wolfpine would put them to sleep, and miss their signal in the third round."""

    @cl.kernel(grid=(1, 4), target=TARGET, check=False)
    def gather(x, out):
        _, me = cl.core()
        ring, free, here = cl.CircularBuffer((4, 32, 32), x.dtype), cl.Semaphore(), cl.Semaphore()

        @cl.datamovement
        def move():
            mine = cl.empty((32, 32), x.dtype)
            for turn in range(x.shape[0]):
                cl.copy(x[turn, me], mine).wait()
                with ring.reserve() as slot:
                    if me == 0:
                        free.set(1, to=(0, range(4)))
                    free.wait(1, reset=0)
                    cl.copy(mine, slot[me], to=(0, 0)).wait()
                    here.increment(to=(0, 0))
                    if me == 0:
                        here.wait(4, reset=0)
                with ring.wait() as slot:
                    if me == 0:
                        cl.copy(slot, out[turn]).wait()

    x, out = normal(3, 4, 32, 32), poisoned((3, 4, 32, 32), np.float32)
    gather(x, out)
    assert (out == x).all()
