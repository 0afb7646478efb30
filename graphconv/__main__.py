"""`python -m graphconv`."""

import sys

from graphconv.cli import main

if __name__ == "__main__":
    sys.exit(main())
