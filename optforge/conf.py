"""Makes the checkout's top-level conf/ folder importable as `optforge.conf`.

Hydra finds the configs at `pkg://optforge.conf`. In a checkout, this module replaces itself with a package whose folder
is conf/. A wheel leaves this file out and holds that folder as optforge/conf/.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).parent.parent / "conf" / "__init__.py")
assert _spec is not None
sys.modules[__name__] = module_from_spec(_spec)
