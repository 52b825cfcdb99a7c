"""`python tests/fuzz --help`"""

import sys
from pathlib import Path

# The checkout comes first, or tests/corelane would pass for the package.
sys.path[:1] = [str(Path(__file__).resolve().parents[up]) for up in (2, 1)] + [
    str(Path(__file__).resolve().parents[1] / "support")
]

if __name__ == "__main__":
    from fuzz.campaign import main

    sys.exit(main())
