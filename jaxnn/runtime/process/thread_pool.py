"""Thread pools for work that releases the GIL, as JAX, NumPy and Arrow do."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

type MapFunction = Callable[..., Iterator[Any]]


def get_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: None and -1 mean all cores, -2 all but one, etc."""
    if n_jobs is not None and (not hasattr(n_jobs, "__index__") or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer; got {n_jobs!r}.")
    if not threading.main_thread().is_alive():  # executors reject work during interpreter shutdown
        return 1
    n_jobs = n_jobs or -1
    return n_jobs if n_jobs > 0 else max(1, (os.process_cpu_count() or 1) + 1 + n_jobs)


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[MapFunction]:
    """Yield an eager `map` on `thread_count` threads, or the built-in `map` for one thread."""
    if thread_count == 1:
        yield map
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            yield pool.map


def prefetch_one[T](tasks: Iterable[T]) -> Iterator[T]:
    """Yield each task after the next has started, so that it runs while this one is consumed."""
    pairs: Iterator[Any] = pairwise(chain(tasks, [None]))
    return (task for task, _ in pairs)
