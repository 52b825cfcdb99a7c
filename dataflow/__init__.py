"""Internal: the IR, its front ends and passes, meshes, and the analyses of a dataflow program."""
