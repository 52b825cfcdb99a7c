"""The compiler's driver: from traced IR, through the passes and the checker, to a target's code."""
