import numpy as np
import pytest
from routed_kernels import CASES

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check, check_run
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.verify import verify
from corelane.dataflow.passes.legality import check_roles
from corelane.dataflow.passes.tensor_routing import AliasContext, route_tensors
from corelane.runtime.targets.interpreter import record

STEERED_BY_DATA = ("index_table", "computed_indices", "ragged_store", "pointer_chasing", "reading_back")


def routed(name):
    kernel, arguments, want = CASES[name](target="interpreter")
    before = kernel.lower(*arguments).compiled.job().kernel
    return route_tensors(before, context := AliasContext()), arguments, want, context.notes


@pytest.mark.parametrize("name", CASES)
def test_the_compute_program_leaves_tensors_to_a_mover(name):
    kernel, arguments, want, _ = routed(name)
    verify(kernel)
    check_roles(kernel, AliasContext())
    assert not walk.find([p.body for p in kernel.launches[0].programs if p.role == "compute"], ir.Tensor)
    verdict = check_run(record(kernel, arguments))
    assert verdict.status == "proved", str(verdict)
    np.testing.assert_array_equal(arguments[0], want)


@pytest.mark.parametrize("name", [name for name in CASES if name not in STEERED_BY_DATA])
def test_the_new_programs_are_proved_for_any_data(name):
    verdict = check(routed(name)[0], {})
    assert verdict.status == "proved", str(verdict)


@pytest.mark.parametrize(("name", "slow"), [("gathered_rows", ""), ("pointer_chasing", "each element of a tensor")])
def test_the_report_names_the_slow_way(name, slow):
    notes = routed(name)[3]
    assert len(notes) == bool(slow) and all(slow in note for note in notes)


def test_a_row_is_one_copy_and_the_table_stays_with_the_mover():
    compute, mover = routed("gathered_rows")[0].launches[0].programs
    assert [copy.src.shape for copy in walk.find(mover.body, ir.Copy)] == [(40,), (5, 40)]
    assert len(walk.find(compute.body, ir.Slot)) == 2
