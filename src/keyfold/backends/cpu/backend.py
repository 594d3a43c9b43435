"""The `Backend` for the CPU."""

from keyfold.backends.cpu.histogram import histogram
from keyfold.backends.cpu.launch.index import bounds, group, ravel
from keyfold.backends.cpu.launch.take import dots, take
from keyfold.backends.cpu.scatter import scatter

__all__ = ["bounds", "dots", "group", "histogram", "ravel", "scatter", "take"]
