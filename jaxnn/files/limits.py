"""Limits on the size of a table, and on how much of it is processed at a time."""

MAX_FILE_SIZE = 8 << 30  # in bytes, after decompression
MAX_LINE_LENGTH = 8 << 20  # in characters
MAX_COLUMN_COUNT = 50_000
MAX_CELL_COUNT = 250_000_000  # in memory at once; it does not apply to `read_blocks`
MAX_COMPRESSION_RATIO = 300
MAX_UNCHECKED_SIZE = 128 << 20  # up to this many bytes, any compression ratio is allowed
BLOCK_SIZE = 8 << 20  # the number of characters that are read at a time


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"the file exceeds the limit of {limit:,} {unit}")


def check_decompressed_size(size: int, compressed_size: int) -> None:
    """Raise an error for a file that is too large, or that compresses better than real tables."""
    check_limit(size, MAX_FILE_SIZE, "bytes")
    if size > max(MAX_UNCHECKED_SIZE, MAX_COMPRESSION_RATIO * compressed_size):
        raise ValueError(
            f"the compression ratio exceeds {MAX_COMPRESSION_RATIO}; decompress it first"
        )


def get_block_row_count(column_count: int) -> int:
    """Return the number of float64 rows that take as much memory as a block of text."""
    return max(1, BLOCK_SIZE // (8 * column_count))
