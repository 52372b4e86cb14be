"""The figures of a GPU that is not here, as the `hardware` group holds them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from optforge.errors import RecipeError, first_line
from optforge.recipe.loading import group_options
from optforge.recipe.options.option import Machine
from optforge.recipe.schema import Count, Natural, Positive, option_error, parse


@dataclass(frozen=True)
class Hardware:
    name: str
    capability: tuple[Natural, Natural]  # (0, 0) is a CPU
    memory_gb: Positive
    fp32_tflops: Positive
    tf32_tflops: Positive
    half_tflops: Positive
    memory_gb_per_s: Positive  # rates are decimal, as datasheets give them
    link_gb_per_s: Positive = 32.0
    host_gb_per_s: Positive = 32.0
    network_gb_per_s: Positive = 12.5
    gpus_per_node: Count = 8
    device_name: str | None = None  # as CUDA reports it
    arithmetic_speed: Positive = 1.0  # that its tensor cores sustain in a training, over what operators' timings give
    is_checked: bool = False  # against a published run

    @property
    def machine(self) -> Machine:
        return Machine(self.capability != (0, 0), self.capability)

    def flops(self, unit: str) -> float:
        """`unit` is fp32, tf32, half or fp8. Every GPU that has fp8 runs it at twice the rate of half."""
        return 2 * self.flops("half") if unit == "fp8" else getattr(self, f"{unit}_tflops") * 1e12


@functools.cache
def hardware_table() -> dict[str, Hardware]:
    """The built-in GPUs, from the slowest to the fastest."""
    texts = [(files("optforge.conf") / "hardware" / f"{name}.yaml").read_text() for name in group_options("hardware")]
    found = filter(None, (read_hardware(yaml.safe_load(text)) for text in texts))
    return {gpu.name: gpu for gpu in sorted(found, key=lambda gpu: (gpu.half_tflops, gpu.memory_gb))}


def read_hardware(source: Any) -> Hardware | None:
    """From a name, a YAML file or a mapping. None stands for this machine's own device."""
    if isinstance(source, Hardware):
        return source
    if source in ("local", {"name": "local"}):
        return None
    if isinstance(source, Mapping):
        if source.get("name") == "local":
            raise RecipeError("hardware=local has no figures to change. Start from a GPU, as in hardware=h100.")
        return parse(Hardware, source, "hardware.")
    if Path(str(source)).suffix.lower() in (".yaml", ".yml"):
        try:
            return parse(Hardware, yaml.safe_load(Path(source).expanduser().read_bytes()), "hardware.")
        except yaml.MarkedYAMLError as error:
            marks = (error.problem_mark, error.context_mark)
            lines = list(dict.fromkeys(mark.line + 1 for mark in marks if mark))
            began = f" ({error.context} that begins on line {lines[1]})" if lines[1:] else ""
            raise RecipeError(f"{source}, line {lines[0]}: {error.problem}{began}. Correct the YAML.") from None
        except (OSError, yaml.YAMLError) as error:
            raise RecipeError(f"hardware={source} cannot be read: {first_line(error)}") from None
    if source not in hardware_table():
        raise option_error("hardware", source, ["local", *hardware_table()])
    return hardware_table()[source]
