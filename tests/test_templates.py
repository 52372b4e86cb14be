"""Chat templates of real models, as trl ships them, with its training templates as the reference."""

import importlib.util
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
