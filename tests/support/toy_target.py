"""A target from outside the package. It builds a listing, and runs the kernel as often as its `repeats` option says."""

from dataclasses import replace

from corelane.dataflow.ir import printer
from corelane.dataflow.machine.mesh import generic_mesh
from corelane.dataflow.stepping import named_scalars
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.tensors import as_array
from corelane.runtime.targets.interpreter import interpret
from corelane.runtime.targets.registry import Target
from corelane.runtime.targets.tiling import Tiling


class ToyTarget(Target):
    name, options, has_clock, tiling = "toy", ("repeats",), False, Tiling(longest_row=64, unit=8)

    def default_mesh(self, grid):
        return replace(generic_mesh(grid or (1, 2)), name="toy")

    def build(self, job, listings):
        return Artifact({"toy": printer.kernel(job.kernel).encode()}, {"repeats": job.options.get("repeats", 1)})

    def load(self, job, artifact):
        def run(addresses, scalars, tensors):
            print(f"toy runs {job.kernel.name}")
            for _ in range(artifact.facts["repeats"]):
                interpret(job.kernel, list(map(as_array, tensors)), named_scalars(job.kernel, scalars))

        return run

    def synchronize(self):
        print("toy is idle")


TOY = ToyTarget()
