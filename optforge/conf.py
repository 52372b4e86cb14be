"""Makes the checkout's top-level conf/ importable as optforge.conf. A wheel holds the folder itself instead."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).parent.parent / "conf" / "__init__.py")
assert _spec is not None
sys.modules[__name__] = module_from_spec(_spec)
