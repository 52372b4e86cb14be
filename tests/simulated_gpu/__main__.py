"""optforge's command line on the simulated GPU: python -m tests.simulated_gpu h100 precision=bf16 steps=10"""

import argparse
import sys

from tests.simulated_gpu import GPUS, CannotSimulateError, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
    parser.add_argument("--count", type=int, default=1, help="how many GPUs the machine has (default: 1)")
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="the arguments of python -m optforge")
    arguments = parser.parse_args()
    try:
        install(arguments.gpu, arguments.count)
    except CannotSimulateError as error:
        sys.exit(str(error))
    print(f"This runs on a simulated {GPUS[arguments.gpu].device_name}. Its times and rates mean nothing.")

    from optforge import cli

    sys.argv = ["optforge", *arguments.overrides]
    cli.main()


if __name__ == "__main__":
    main()
