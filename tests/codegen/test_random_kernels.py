import pytest
from gpu import also_built
from random_kernels import random_case

import corelane as cl
from corelane.codegen.host.cpu import find_cpu


@pytest.mark.parametrize("seed", range(28))
def test_interpreter_agrees_with_numpy(seed):
    with also_built():
        random_case(seed).check(target="interpreter")


@pytest.mark.parametrize(
    ("cpu", "seeds"), [("avx512", range(16)), ("avx2", range(8, 24)), ("sse2", range(4)), ("native", range(24, 28))]
)
def test_host_agrees_with_numpy(cpu, seeds):
    try:
        find_cpu(cpu)
    except cl.DeviceError as error:
        pytest.skip(str(error))
    for seed in seeds:
        random_case(seed).check(cpu=cpu, check=False)
