"""Timing several functions fairly on a machine whose speed drifts."""

import statistics
import time


def compare(functions, rounds=9, pause=0.05):
    """The median seconds of each function, from rounds in which each takes one iteration.

    The pause lets the last function's threads stop spinning.
    """
    times = {name: [] for name in functions}
    for iteration in range(rounds + 1):
        for name, function in functions.items():
            time.sleep(pause)
            start = time.perf_counter()
            function()
            if iteration:  # the first round warms up
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}
