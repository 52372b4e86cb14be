"""scripts/count_step: counts one steady step of Llama 3 8B on the simulated H100, for optforge and for its peers.

The step has 2,048 tokens in bf16, and LoRA has rank 16 on every linear layer. Counts do not vary, so each case runs
once, in a process of its own. They are not timings, and do not come from a real GPU.
"""

import argparse
import json
import subprocess
import sys
from typing import Any, NamedTuple

from benchmarks.llama_contenders import LIGER, OPTFORGE, PEFT
from benchmarks.race import Target, markdown

GIB = 2**30
_ON_SIMULATED_H100 = """
import json, sys
import tests.simulated_gpu
tests.simulated_gpu.install("h100")
from benchmarks.step_counter import count_case
print(json.dumps(count_case(**json.loads(sys.argv[1]))))
"""


class Case(NamedTuple):
    contender: str
    overrides: tuple[str, ...] = ()
    optimizer_name: str = "adamw"
    lora: bool = True


STOCHASTIC = "precision=bf16_true", "precision.rounding=stochastic"
CASES = {
    "lora": Case(OPTFORGE),
    "peft": Case(PEFT),
    "liger": Case(LIGER),
    "qlora": Case(OPTFORGE, ("quantization=nf4",)),
    "qlora_checkpointed": Case(OPTFORGE, ("quantization=nf4", "checkpointing=full")),
    "lora_compiled": Case(OPTFORGE, ("compile_mode=default",)),
    "adamw_8bit": Case(OPTFORGE, ("checkpointing=full",), "adamw_8bit", lora=False),
    "stochastic": Case(OPTFORGE, (*STOCHASTIC, "checkpointing=full"), lora=False),
}


def count_in_own_process(name: str, verbose: bool) -> dict[str, Any]:
    """Returns the counts of one of `CASES`. The simulated GPU has to be installed before torch is used."""
    command = [sys.executable, "-c", _ON_SIMULATED_H100, json.dumps(CASES[name]._asdict() | {"verbose": verbose})]
    *details, figures = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    print(f"Counted {name}.", *details, sep="\n", file=sys.stderr, flush=True)
    return json.loads(figures)


def targets(found: dict[str, dict[str, Any]]) -> list[Target]:
    """Returns the targets of those cases that were counted."""
    listed = []

    def at_most(name: str, figure: str, unit: float, limit: float) -> None:
        if name in found:
            listed.append(
                Target(f"{name}: {figure.replace('_', ' ')}", found[name][figure] / unit, limit, at_most=True)
            )

    at_most("lora", "launches", 1, 2400)
    at_most("lora", "bytes_moved", 1e9, 135)
    at_most("lora", "peak_allocated", GIB, 26)
    at_most("qlora", "launches", 1, 2900)
    at_most("qlora", "bytes_moved", 1e9, 175)
    at_most("qlora_checkpointed", "peak_reserved", GIB, 7.2)
    at_most("adamw_8bit", "optimizer_bytes_a_weight", 1, 20)
    at_most("stochastic", "optimizer_bytes_a_weight", 1, 20)
    if "lora" in found and "liger" in found:
        for figure in ("launches", "bytes_moved", "peak_allocated"):
            ratio = found["lora"][figure] / found["liger"][figure]
            listed.append(Target(f"lora over liger: {figure.replace('_', ' ')}", ratio, 1, at_most=True))
    return listed


def table(found: dict[str, dict[str, Any]]) -> str:
    """Returns the counts of each case as a Markdown table."""
    rows = [["case", "launches", "GB moved", "waits", "peak GiB", "reserved GiB", "optimizer's bytes a weight"]]
    for name, figures in found.items():
        rows.append(
            [
                name,
                f"{figures['launches']:,}",
                f"{figures['bytes_moved'] / 1e9:.1f}",
                str(figures["waits"]),
                f"{figures['peak_allocated'] / GIB:.2f}",
                f"{figures['peak_reserved'] / GIB:.2f}",
                f"{figures['optimizer_bytes_a_weight']:.1f}",
            ]
        )
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"some of {', '.join(CASES)}; all by default")
    parser.add_argument("--verbose", action="store_true", help="also list the operators that move the most")
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - set(CASES)
    if unknown:
        parser.error(f"There is no case {unknown.pop()}. Choose from: {', '.join(CASES)}.")
    found = {name: count_in_own_process(name, arguments.verbose) for name in arguments.cases or CASES}
    print(table(found))
    listed = targets(found)
    if listed:
        print(markdown([("target", "counted", "bound", ""), *(target.row() for target in listed)]))


if __name__ == "__main__":
    main()
