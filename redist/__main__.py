"""`python -m redist`."""

import sys

from redist._cli import main

if __name__ == "__main__":
    sys.exit(main())
