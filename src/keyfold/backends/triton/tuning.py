"""The thresholds of GPU plans. `chip` has the facts that differ between devices."""

MOST_ENTRIES = 64  # the work is quadratic in them; float32 keeps the accuracy promise up to twice as many

SPARSE_RATIO = 2  # outputs for each entry, beyond which runs are sparse

MOST_SLICES = 32  # of a sort; each takes about ten launches
LEAST_BLOCK = 32  # columns of gathered rows that are reduced at once, however little workspace there is

UNROLL = 4
STATE_BYTES = 16
LEAST_VECTOR = 2
MOST_REPEATS = 4
WIDE_WARPS = 4
RUN_REGISTERS = 0
BANDED_RATIO = 8
COMMON_THREADS = 256
COMMON_TERMS = 2
COMMON_PROGRAMS = 4
CACHES = True
OWNED_THREADS = 512
OWNED_TERMS = 4
OWNED_REGISTERS = 0
MID_TERMS = 1 << 24
PRIVATE_TERMS = 4

TABLE_THREADS = 512  # of a program with a table of its own
COPIES_BYTES = 96 * 1024  # up to which a private table is replicated

# Choices that fix the bits assume this much memory on chip, whatever the chip has.
NOMINAL_BYTES = 199 * 1024
ONE_WORD_ENTRIES = 1 << 22
LONG_INDEX = 1 << 31  # entries that a signed word of 32 bits cannot count

SHORT_FIBER = 1 << 14  # entries that one program sweeps in about the time of a launch
FEW_TERMS = 1 << 21
SMALL_TABLE = 1 << 20  # cells
