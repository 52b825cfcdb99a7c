"""The checker counts as the targets do, in 64 bits."""

import numpy as np
import pytest

import corelane as cl
from corelane.dataflow.checker.proof import check
from corelane.inspection.checking import first_launch


def briefly(kernel):
    return check(first_launch(kernel, np.zeros(1)).compiled.kernel, budget=5000)


def signalling(initial, amounts, wanted, repeats=1):
    @cl.kernel(grid=(1, 2), check=False)
    def signal(out):
        counter = cl.Semaphore(initial)

        @cl.datamovement
        def program():
            if cl.core()[1] == 0:
                for _ in range(repeats):
                    for amount in amounts:
                        counter.increment(amount, to=(0, 1))
            else:
                counter.wait_at_least(wanted)
                out[0] = 1

    return signal


@pytest.mark.parametrize(
    "arguments",
    [(0, [2**62] * 2, 2**62), (2**63, [], 1), (2**63 - 1, [1], 5), (-(2**63), [-1, 1], 0), (0, [2**40], 1, 2**24)],
)
def test_a_semaphore_that_may_wrap_is_not_proved(arguments):
    assert briefly(signalling(*arguments)).status != "proved"


def test_a_semaphore_may_reach_the_end_of_its_range():
    assert cl.check(signalling(-1, [2**62] * 2, 2**63 - 1), np.zeros(1)).status == "proved"


def test_every_target_wraps_a_semaphore(target):
    signalling(-(2**63), [-1], 2**63 - 1).using(target=target)(out := np.zeros(1))
    assert out[0] == 1


def test_signals_that_wrap_only_if_they_run_ahead_are_not_proved():
    @cl.kernel(grid=(1, 1))
    def seesaw(out):
        counter = cl.Semaphore()

        @cl.datamovement
        def rise():
            for _ in range(2**24):
                counter.increment(2**40)

        @cl.datamovement
        def fall():
            for _ in range(2**24):
                counter.wait_at_least(2**40)
                counter.increment(-(2**40))

    assert briefly(seesaw).status == "not proved"


@pytest.mark.parametrize(
    ("index", "status"),
    [
        (lambda i: i * 2**60, "faulty"),
        (lambda i: i * 2**32 * 2**32, "faulty"),
        (lambda i: i * -(2**63) + 1, "faulty"),
        (lambda i: i * 2**57, "proved"),
        (lambda i: i * 2**62 * 4 + i, "proved"),
    ],
)
def test_iterations_whose_indices_wrap_onto_each_other_race(index, status):
    @cl.kernel(grid=(1, 1))
    def update(out):
        @cl.compute
        def program():
            for i in cl.parallel(64):
                out[index(i)] += 1

    assert cl.check(update, np.zeros(4)).status == status


def test_a_loop_of_more_iterations_than_a_word_counts_gets_a_verdict():
    @cl.kernel(grid=(1, 1))
    def endless(out):
        @cl.compute
        def program():
            for i in cl.parallel(2):
                for j in range(-(2**63), 2**63 - 1):
                    out[i + j] += 1

    assert cl.check(endless, np.zeros(4)).status == "not proved"
