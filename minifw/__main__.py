"""`python -m minifw` is the `minifw` command."""

import sys

from minifw.cli import main

if __name__ == "__main__":
    sys.exit(main())
