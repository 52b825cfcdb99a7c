"""Each function has one bad line, marked with the words that its error must contain."""

import inspect
import re

import numpy as np
import pytest
from blockwise import blockwise

import corelane as cl

X = np.ones((3, 4), np.float32)
LOG, TICKETS = [], 0


def uses_try(x, n):
    try:  # CompileError: `try` cannot be compiled
        return x + n
    finally:
        pass


def assigned_in_one_branch(x, n):
    if n > 0:
        y = x + 1
    return y  # CompileError: only one branch


def assigned_in_a_loop(x, n):
    for _ in range(n):
        y = x + 1
    return y  # CompileError: may have no value after it


def appends_in_a_loop(x, n):
    parts = []
    for i in range(n):
        parts.append(x + i)  # CompileError: changes a Python list
    return parts[0]


def note():
    LOG.append(1)  # CompileError: changes a Python list


def changes_a_global(x, n):
    for _ in range(n):
        note()
    return x


def changes_shape(x, n):
    for _ in range(n):
        x = x.sum(axis=0, keepdims=True)  # CompileError: could be a float32 block of shape (3, 4) or
    return x


def run_time_shape(x, n):
    return cl.zeros((n, 4))  # CompileError: known only when the kernel runs


def run_time_length(x, n):
    return x[:n]  # CompileError: length must be a constant


def block_as_condition(x, n):
    if x > 0:  # CompileError: expected one number
        return x


def handed_to_numpy(x, n):
    return np.dot(x, x.T)  # CompileError: NumPy cannot work on a float32 block


def bad_broadcast(x, n):
    return x + x.T  # CompileError: (3, 4) and (4, 3) do not broadcast


def bad_matmul(x, n):
    return x @ x  # CompileError: inner sizes differ


def numpy_on_a_block(x, n):
    return np.exp(x)  # CompileError: NumPy's `exp` cannot work


def masked_by_one_truth(x, n):
    return x[x[0, 0] > n]  # CompileError: cannot be a mask


def gathers_with_a_block(x, n):
    return x[cl.iota(3)]  # CompileError: a block of indices


def reads_the_index_afterwards(x, n):
    i = 0
    for i in range(n):
        x[i] = 0
    return x + i  # CompileError: `i` is a loop's index


def leaves_a_slice(x, n):
    return x + x[:, 1:3][0, n]  # BoundsError: index 2 leaves a slice of 2


def slices_past_a_slice(x, n):
    return x + x[:, :3][:, n : n + 2].sum()  # BoundsError: a slice of 2 from 2 leaves a slice of 3


def needs_constants_for_a_run_time_count(x, n):
    step = 1
    while step < n:
        x[:, step:] += 1  # CompileError: length must be a constant
        step *= 2
    return x


def unknown_name(x, n):
    return x + missing  # noqa: F821  # CompileError: `missing` is not defined


def endless(x, n):
    return endless(x, n)  # CompileError: recursion


def constant_index(x, n):
    return x[3]  # BoundsError: index 3 leaves axis 0


def run_time_index(x, n):
    return x[n + 1]  # BoundsError: outside


def index_from_data(x, n):
    y = cl.zeros((3, 4))
    for i, j in cl.parallel(3, 4):
        y[i, j] = x[i, j + int(x[i, j])]  # BoundsError: outside
    return y


def carries_through_parallel(x, n):
    total = 0
    for i in cl.parallel(3):
        total += x[i, 0]  # CompileError: parallel loop
    return x + total


def writes_through_a_choice(x, n):
    a, b = x + 1, x + 2
    chosen = a if n > 0 else b
    chosen[0] = 0  # CompileError: stands for one block or another
    return a


def writes_through_one_of_two_names(x, n):
    a, b = x + 1, x + 2
    if n > 0:
        a = b = x * 2
    a += 1  # CompileError: stands for one block or another
    return b


def ticket():
    global TICKETS
    TICKETS += 1
    return TICKETS


def counts_in_python(x, n):
    for _ in range(n):
        x = x + ticket()  # CompileError: `ticket` changes a Python object
    return x


def compares_with_an_array(x, n):
    return x == X  # CompileError: cannot compare


def compares_with_too_much(x, n):
    return x * (n < 2**63)  # CompileError: no integer type holds both


def wrong_approximation(x, n):
    return cl.math.gelu(x, approximate=True)  # CompileError: "none" or "tanh"


def copies_in_compute(x, n):
    cl.copy(x, cl.empty((3, 4))).wait()  # CompileError: cannot start copies
    return x


def fails_an_assert(x, n):
    assert n < 1, f"n is {n}"  # DeviceError: n is 2
    return x


CASES = [f for f in list(globals().values()) if inspect.isfunction(f) and f.__code__.co_varnames[:2] == ("x", "n")]


@pytest.mark.parametrize("function", CASES)
def test_the_error_names_the_cause_and_the_line(function, target):
    lines, first = inspect.getsourcelines(note if function is changes_a_global else function)
    ((offset, kind, words),) = [
        (n, *m.groups()) for n, text in enumerate(lines) if (m := re.search(r"# (\w+Error): (.*)", text))
    ]
    with pytest.raises(getattr(cl, kind)) as caught:
        blockwise(function, X, n=2, target=target, check=False)
    heading, excerpt, carets = str(caught.value).splitlines()[:3]
    assert heading.startswith(f"{__file__}:{first + offset}: ") and words in heading
    assert excerpt.strip() == lines[offset].strip() and set(carets.strip()) == {"^"}


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda t: sum(t[0]), "cannot be iterated over"),
        (lambda t: t[0] == 0, "cannot compare"),
        (lambda t: 1 if t[0] else 2, "neither true nor false"),
        (lambda t: t[0, 1:3][2], "leaves a slice of 2"),
    ],
)
def test_a_part_of_a_tensor_is_not_taken_for_its_elements(use, words):
    @cl.kernel(grid=(1, 1))
    def kernel(t):
        @cl.compute
        def compute():
            t[0, 0] = use(t)

    with pytest.raises(cl.Error, match=words):
        kernel(X.copy())


@pytest.mark.parametrize("options", [{"shape": (2.5,)}, {"shape": (4, -1)}, {"placement": "rows"}])
def test_a_bad_annotation_is_refused_where_it_is_written(options):
    with pytest.raises(cl.ArgumentError, match=r"cl\.Tensor\(\*\*options\)"):
        cl.Tensor(**options)
