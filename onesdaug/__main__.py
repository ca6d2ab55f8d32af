"""Runs the command line for `python -m onesdaug`."""

from onesdaug.cli.main import main

main()
