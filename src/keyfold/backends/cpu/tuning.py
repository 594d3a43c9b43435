"""The CPU's thresholds, each with its reason."""

# Past this many outputs an entry, visiting every output costs more than hashing every entry.
SPARSE_RATIO = 16
# Under this many entries an output, a table costs more to clear and to write out than it saves.
DIRECT_RATIO = 2
# Past this row size, sorting an entry costs less than updating its row in a table.
NARROW_ROW_BYTES = 64
# A table of this size stays in a core's second cache while the input streams past.
CACHED_TABLE_BYTES = 512 << 10
# Among so few keys a term often waits for the one before it; replicas of this still fit the first cache.
TINY_TABLE_BYTES = 2 << 10
# A table of this size stays in the first cache, and updating it beats fetching rows out of order.
FIRST_CACHE_BYTES = 32 << 10
# Beyond this, a table is in the last cache or in memory, and its slots are worth asking for early.
NEAR_CACHE_BYTES = 1 << 20
# What a last cache may be taken to hold. It is a constant because strategies, and so bits, depend on it.
FAR_CACHE_BYTES = 16 << 20
# Tables of this size start to lose their lines in the last cache to the input that streams past.
CROWDED_BYTES = 12 << 20
# Rows are asked for this far ahead: what memory delivers to a core in the time of a few misses.
LOOKAHEAD_BYTES = 8 << 10
# The rows of so small a source are in some cache, and asking for them costs more than waiting.
UNASKED_BYTES = 512 << 10
# From this many entries on, a pass to find a histogram's length costs more than a sample and spare bins.
GUESS_FROM, SAMPLE = 1 << 17, 1024
# With this many terms a slot, clearing and merging one more table is a small part of filling it.
TERMS_PER_SLOT = 16
# Floating sums are cut into slices whatever the machine, so that the largest still has work for each core.
MAX_SLICES = 64
# A task of this many terms takes some 10 microseconds, far longer than claiming it.
TASK_TERMS = 1 << 15
# Moving this much takes longer than waking one more thread.
THREAD_BYTES = 256 << 10
# Rows with fewer entries than this cost more to set up than to reduce, so they are taken side by side.
SHORT_ROW = 64
# So few columns with keys of their own do not fill one turn of the loop, so they are taken one by one.
FEW_COLUMNS = 6
# Gathered rows are worth copying into blocks that fit the last cache if each is read this often.
READS_PER_ROW = 8
# A run is cut into pieces of at least this length, and all runs into at most about this many.
PIECE_LENGTH, MAX_PIECES = 1024, 512
# Under this many entries the sorted order stays in a core's cache, and a second thread takes lines from it.
SHARED_SORT_FROM = 1 << 19
# Sorting through buckets moves each entry twice, which this many threads make up for. The places that are
# being written in so many buckets stay in the first cache.
BUCKET_THREADS, BUCKETS = 4, 128
# A core can fill the runs of so many keys at once, in an order that does not fit its caches.
FEW_STREAMS = 2048
# Rows of up to this size share a cache line with so many others that they are dealt to their owners.
DEALT_ROW_BYTES = 32
# The most that is loaded at a time from rows that start anywhere: a wider load nearly always spans two lines.
UNALIGNED_BYTES = 32
# A head of up to so many columns fills too few registers to be worth a pass of its own.
JOINED_HEAD = 64
