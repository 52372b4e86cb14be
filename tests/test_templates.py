"""Chat templates of real models, as trl ships them, with its training templates as the reference."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from optforge import RecipeError
from optforge.data.conversation import Conversation
from optforge.data.messages import read_messages, read_tools
from optforge.data.notes import Notes
from optforge.data.template import ChatTemplate
from optforge.data.turns import Turns
from optforge.models.tokenizer import load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
