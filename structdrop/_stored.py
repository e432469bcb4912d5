"""Opens what earlier releases stored. Importing this module is all that it takes."""

import sys

from ._core import layouts
from ._layers import modules
from ._training import schedule

# Pickles of formats 1 and 2 name these modules.
sys.modules["structdrop._layouts"] = layouts
sys.modules["structdrop._modules"] = modules
sys.modules["structdrop._schedule"] = schedule
