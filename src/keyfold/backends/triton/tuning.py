"""The thresholds of GPU plans. `chip` has the facts that differ between devices."""

MOST_ENTRIES = 64  # the work is quadratic in them; float32 keeps the accuracy promise up to twice as many

SPARSE_RATIO = 2  # outputs for each entry, beyond which runs are sparse

MOST_SLICES = 32  # of a sort; each takes about ten launches
LEAST_BLOCK = 32  # columns of gathered rows that are reduced at once, however little workspace there is

# Terms of a run that a thread has in flight. On an H200, 8 seldom gains, and 2 loses up to half.
UNROLL = 4
PIECES_UNROLL = 8  # the upper levels have too few threads to fill the chip
STATE_BYTES = 32  # of one thread's columns; with half as many, a graph's rows of 64 take a sixth longer
MOST_REPEATS = 4  # with 8, rows of an odd width take a fifth longer
RUN_REGISTERS = 96  # left to itself, the assembler takes 128 for such a thread
PROGRAM_TERMS = 16  # for each lane, on average, that are worth starting a program
LEAST_PROGRAMS = 128  # for a core, so that long runs even out

DOT_STEPS = 4  # along a row; the fewer terms at once, the smaller the tree that each pair pays for
DOT_ELEMENTS = 256  # of a tile

STRIP = 32  # columns of a table that lie together

# A call that sorts takes 70 microseconds, in which atomics add about so many terms.
MID_TERMS = 1 << 21
BANDED_RATIO = 8  # entries an output, from which a pass saved is worth clearing and reading a larger table

COMMON_THREADS, COMMON_TERMS = 256, 2  # of a program that updates the common table, and of each thread
BUSY_THREADS = 1024  # on a core, to keep memory busy
BUSY_REGISTERS = 65536 // BUSY_THREADS
TABLE_THREADS, TABLE_TERMS = 512, 4  # the same, for a program with a table of its own
COPIES_BYTES = 96 * 1024  # up to which a private table is replicated

# Choices that fix the bits assume this much memory on chip, whatever the chip has.
NOMINAL_BYTES = 199 * 1024
ONE_WORD_ENTRIES = 1 << 22
LONG_INDEX = 1 << 31  # entries that a signed word of 32 bits cannot count

SHORT_FIBER = 1 << 14  # entries that one program sweeps in about the time of a launch
FEW_TERMS = 1 << 21  # that one launch takes as quickly as several
SMALL_TABLE = 1 << 20  # cells
