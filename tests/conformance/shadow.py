"""Trying on a target, or on its simulator, each kernel that the host launches."""

import traceback

TOLERANCE = 2e-2  # of a tensor's norm


class Shadow:
    """Gives each kernel that the host launches to the target too, and keeps the first fault."""

    def __init__(self, mode, report):
        self.mode, self.report, self.seen = mode, report, set()
        self.fault, self.worst, self.spills = None, 0.0, []

    def launch(self, compiled, launch, on_host):
        if self.fault or compiled.text in self.seen:
            return on_host(compiled, launch)
        self.seen.add(compiled.text)
        copies = {id(x): x.detach().clone() for x in launch.tensors if self.mode == "compare"}
        tensors = [copies.get(id(x)) for x in launch.tensors]
        on_host(compiled, launch)
        self.report("timed out", f"in `{compiled.kernel.name}`")
        job = compiled.job(launch.aliased)
        try:
            artifact = compiled.target.build(job, listings=False)
            self.spills += [note.partition(":")[0] for note in artifact.notes if "is in global memory" in note]
            if self.mode == "compare":
                compiled.target.load(job, artifact)([x.data_ptr() for x in tensors], launch.scalars, tensors)
                self.compare(compiled, tensors, launch.tensors)
        except Exception as error:
            traceback.print_exc(limit=-8)
            self.fault = error

    def compare(self, compiled, found, wanted):
        """Where the host leaves no finite value, as in the parts of an output that nothing writes, any will do."""
        for tensor, ours, theirs in zip(compiled.kernel.tensors, found, wanted, strict=True):
            ours, theirs = ours.double(), theirs.detach().double()
            finite = theirs.isfinite()
            error = float((ours - theirs)[finite].norm() / theirs[finite].norm().clamp(1e-30))
            assert error <= TOLERANCE, f"`{tensor.name}` of `{compiled.kernel.name}` is off by {error:.2g} of its norm"
            assert (ours == theirs)[theirs.isinf()].all(), f"`{tensor.name}` lacks the host's infinities"
            self.worst = max(self.worst, error)
