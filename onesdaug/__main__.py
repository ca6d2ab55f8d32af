"""Starts the command line, for `onesdaug` and for `python -m onesdaug`."""

import os
import sys


def start() -> None:
    """Run the command line. Ctrl-C gives status 130, even while its modules are loading."""
    if sys.argv[1:2] in (["teach"], ["watch"]):
        # Their matrices are small, and idle BLAS threads would spin on the encoder's cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from onesdaug.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    start()
