"""Predicts how matmul.py would run on 8 x 8 cores of a Tenstorrent Wormhole, and writes the picture."""

import sys

import ml_dtypes
import numpy as np
from matmul import matmul

import corelane as cl

if __name__ == "__main__":
    path = sys.argv[1] if sys.argv[1:] else "view.html"
    a, b, out = (np.empty((4096, 4096), ml_dtypes.bfloat16) for _ in range(3))  # only their shapes are used
    view = cl.view(matmul.using(grid=(8, 8), mesh="wormhole", fidelity=2), a, b, out)
    view.save(path)
    print(f"{view}\nOpen {path} in a browser.")
