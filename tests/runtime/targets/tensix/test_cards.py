"""The way to a card, with a stand-in for the driver: taking it, asking what it lacks, and leaving it."""

import numpy as np
import pytest
import stand_in_driver
from blockwise import poisoned

import corelane as cl
from corelane.runtime.targets.tensix import resets
from corelane.runtime.targets.tensix.connection import disconnect
from corelane.runtime.targets.tensix.monitor import Progress

pytestmark = pytest.mark.slow
ALL_HELD = 0x47800


@pytest.fixture
def card(tmp_path, monkeypatch):
    disconnect()
    yield lambda chip, **properties: stand_in_driver.install(tmp_path, monkeypatch, chip, **properties)
    disconnect()


@cl.kernel(grid=(1, 1))
def count(out):
    @cl.datamovement
    def write():
        assert out[0] != 13
        out[0] = 7


@cl.kernel(grid=(1, 1), check=False)
def endless(out):
    @cl.datamovement
    def poll():
        while out[0] != 1:
            pass


def run(chip, old=0):
    out = np.int32([old])
    count.using(target=chip)(out)
    return out[0]


def without_cores(log):
    return [event for event in log if event[0] not in ("reset", "write")]


def running_cores(log):
    last = {event[1:3]: event[3] for event in log if event[0] == "reset"}
    return [place for place, held in last.items() if held != ALL_HELD]


@pytest.mark.parametrize(
    ("chip", "start", "end"), [("wormhole", [0xAABA, 0xAA52], 0xAA54), ("blackhole", [0x52], 0x54)]
)
def test_a_card_is_locked_and_clocked_for_as_long_as_it_is_used(chip, start, end, card):
    log, lock = card(chip, disabled=0b101), "CHIP_IN_USE_3_PCIe"
    assert run(chip) == 7
    taken = [("lock", lock), ("create", 3), ("power", "BUSY"), *(("message", code) for code in start)]
    assert without_cores(log()) == taken
    stopped = {event[1:3] for event in log()[: log().index(taken[3])] if event[0] == "reset"}
    xs, ys = (range(18, 26), range(18, 26)) if chip == "wormhole" else ([*range(1, 8), *range(10, 15)], range(2, 12))
    assert stopped == {(x, y) for x in xs for y in ys}  # all that work, and none that is disabled
    disconnect()
    assert without_cores(log()) == [*taken, ("message", end), ("power", "IDLE"), ("unlock", lock)]


def test_a_card_in_use_is_not_touched(card):
    log = card("wormhole", owner=4321)
    with pytest.raises(cl.DeviceError, match="process 4321 is using card 3"):
        run("wormhole")
    assert log() == []


@pytest.mark.parametrize(
    ("chip", "properties", "settings", "error", "message"),
    [
        ("wormhole", {"disabled": 0b1001}, {"grid": (9, 1)}, cl.CapacityError, "9 x 1 grid .* has 8 x 8 working"),
        ("blackhole", {"disabled": 0b111}, {"grid": (1, 12)}, cl.CapacityError, "1 x 12 grid .* has 10 x 11 working"),
        ("blackhole", {"disabled_banks": 0b100}, {}, cl.CapacityError, 'this card has 7(?s:.*)mesh="p100a"'),
        ("wormhole", {"translated": False}, {}, cl.DeviceError, "does not translate"),
        ("blackhole", {}, {"target": "wormhole"}, cl.DeviceError, "BLACKHOLE, not a Wormhole"),
    ],
)
def test_what_a_card_lacks_is_asked_before_anything_is_written(chip, properties, settings, error, message, card):
    log = card(chip, reads=0, **properties)
    with pytest.raises(error, match=message):
        count.using(**{"target": chip, "check": False, **settings})(poisoned(1, np.int32))
    assert "write" not in {event[0] for event in log()} and log()[-1][0] == "unlock"


def test_a_card_with_seven_banks(card):
    @cl.kernel(grid=(1, 1), target="blackhole", mesh="p100a")
    def copy(x, out):
        @cl.datamovement
        def move():
            block = cl.empty(x.shape, x.dtype)
            cl.copy(x, block).wait()
            cl.copy(block, out).wait()

    log = card("blackhole", disabled_banks=0b100)
    x, out = np.arange(9 << 10, dtype=np.int32), poisoned(9 << 10, np.int32)
    copy(x, out)
    assert (out == x).all() and ("write", 18, 20) in log() and ("write", 18, 23) not in log()


def test_a_failed_check_stops_the_cores(card):
    log = card("wormhole")
    with pytest.raises(cl.DeviceError, match="in `write` on core"):
        run("wormhole", 13)
    assert not running_cores(log()) and log()[-1][0] == "unlock"


def test_an_interrupt_stops_the_cores(card, monkeypatch):
    def interrupt(self, text):
        assert running_cores(log())
        raise KeyboardInterrupt

    log = card("wormhole")
    monkeypatch.setattr(Progress, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        endless.using(target="wormhole")(np.zeros(1, np.int32))
    assert not running_cores(log()) and log()[-1][0] == "unlock"


@pytest.mark.parametrize("byte", [0, 255])
def test_a_dead_card_is_not_waited_for_without_end(byte, card, monkeypatch):
    card("wormhole", reads=byte)
    monkeypatch.setattr(resets, "_BOOT_CLOCKS", 1000)
    with pytest.raises(cl.DeviceError, match=r"(?s)test_cards.py:\d+: .* core \(0, 0\) does not start.*tt-smi -r"):
        run("wormhole")
