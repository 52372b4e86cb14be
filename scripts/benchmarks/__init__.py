"""The benchmarks behind the scripts. They are not part of the installed package."""
