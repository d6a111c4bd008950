"""Headrace: distributed training with parameter servers."""

import lazy_loader

from headrace.core import stacks as _stacks

# The names are in `__init__.pyi`. The command line and the launcher need none, and start at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0.dev0"

_stacks.offer_stacks()
