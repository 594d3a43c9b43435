"""The thresholds of Ascend plans. `chips` has the facts that differ between devices."""

WIDE_ROW = 128  # bytes, from which a vector lies along the row
MOST_PAIRWISE = 64  # entries; the work is quadratic in them

ENTRIES_ACROSS = 16  # in a tile of narrow rows
LEAST_STEPS = 32  # in a chunk

# CANN's limits: up to these entries, or beyond these bins, a merge costs more than the other cores save.
FEW_ENTRIES = 4096
FEW_BINS = 2048

SHORT_FIBER = 256  # entries and outputs, up to which a fiber gets the least tile and table

# Work is cut into at most this many parts, which 40, 48 and 72 cores all share evenly. Being a constant, it
# keeps the order of additions from depending on the cores.
PARTS = 720

BLOCK_BYTES = 32  # the unit in which the buffer is addressed
GRAIN = 64  # elements; tiles are multiples of it, so that those of every type are aligned to 32 bytes

NOMINAL_WINDOW = 4096  # bins
MOST_WINDOWS = 256  # each reads the whole index, so beyond a few for each core a sort does less work
