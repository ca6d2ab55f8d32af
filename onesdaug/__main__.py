"""Starts the command line, for `onesdaug` and for `python -m onesdaug`."""

import sys


def start() -> None:
    """Run the command line. Ctrl-C gives status 130, even while its modules are loading."""
    try:
        from onesdaug.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    start()
