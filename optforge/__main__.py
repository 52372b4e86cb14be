"""Runs the command line for `python -m optforge`."""

from optforge.cli import main

if __name__ == "__main__":
    main()
