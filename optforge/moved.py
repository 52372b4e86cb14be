"""Lets pickles and `_target_` strings find what earlier releases had under another name."""

import json
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.resources import files
from types import ModuleType
from typing import Any


class MovedModules(MetaPathFinder, Loader):
    """Asked only for what no other finder has. moved.json has each old name's home, or "*" for the rest."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith("optforge."):
            return None
        moves = json.loads((files("optforge") / "moved.json").read_bytes())
        state = moves.get(name.removeprefix("optforge."))
        return None if state is None else ModuleSpec(name, self, loader_state=state, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        homes: Any = module.__spec__ and module.__spec__.loader_state

        def find(name: str) -> Any:
            if name.startswith("__") or not (place := homes.get(name, homes.get("*"))):
                raise AttributeError(name)
            home, _, renamed = place.partition(":")
            return getattr(import_module(f"optforge.{home}"), renamed or name)

        vars(module)["__getattr__"] = find
