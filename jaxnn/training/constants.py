"""Constants that trade off speed, memory and responsiveness."""

# The work in one call of the compiled loop. It takes a few tenths of a second on a CPU, which is
# the latency of Ctrl-C and of divergence detection. The unit is that of `count_operations`.
OPERATIONS_PER_CALL = 1e10
ACCELERATOR_SPEEDUP = 30  # an accelerator gets this many times more work per call

MAX_FULL_BATCH_STEPS = 4096  # per call; this is the length of the array of costs

# These three determine which rows a step receives. Changing one changes the checkpoint format.
SHUFFLE_BLOCK_ROWS = 2**16  # a small data set is shuffled for as many epochs as fit in this
WINDOW_BYTES = 2**24  # the part of a memory-mapped `x` that is in memory at one time
CHUNKS_PER_WINDOW = 64  # a window is read from this many random offsets, to mix a sorted file

# The device buffer for one call's records. Every call clears and reads it, so it is small.
RECORD_BUFFER_BYTES = 2**16
MAX_RECORDS_PER_CALL = 1024

# Limits on a group of vectorised runs. On a CPU, vectorising hides the overhead of small steps, and
# helps only while parameters × rows fits in the cache. On an accelerator, memory is the limit.
MAX_CPU_GROUP_SIZE = 8
MAX_CPU_GROUP_WORK = 2**19
MAX_ACCELERATOR_GROUP_BYTES = 2**30

SAVE_INTERVAL_SECONDS = 5.0
MAX_SAVE_TIME_FRACTION = 0.015  # the interval grows if saving would take more of the run time
PROGRESS_DELAY_SECONDS = 1.0  # a shorter job shows no progress bar
