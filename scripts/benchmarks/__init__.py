"""The benchmarks behind the scripts in scripts/. They are not part of the installed package.

A module with a `main` is run by the script that its header names. race.py has what most of them share.
"""
