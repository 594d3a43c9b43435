"""The `Backend` for the CPU."""

from keyfold.backends.cpu.histogram import histogram
from keyfold.backends.cpu.indexing import bounds, group, ravel
from keyfold.backends.cpu.scatter import scatter
from keyfold.backends.cpu.taking import dots, take

__all__ = ["bounds", "dots", "group", "histogram", "ravel", "scatter", "take"]
