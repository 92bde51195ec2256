"""A checkpoint directory, with one file for each group of runs, from which training resumes."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn.runtime.sharding import all_gather, is_multi_process
from jaxnn.storage.archive import Archive, read_archive, write_archive
from jaxnn.storage.atomic import TEMPORARY_SUFFIX
from jaxnn.training import constants
from jaxnn.training.checkpoint.fingerprint import compute_fingerprint, describe_differences
from jaxnn.training.checkpoint.format import FILE_PATTERN, restore_group, serialize_group
from jaxnn.training.config import RunConfig
from jaxnn.training.data.sources import MemoryMappedDataSource
from jaxnn.training.loop.driver import Driver


class CheckpointDirectory:
    """Only process 0 accesses the directory, and it broadcasts what it reads.

    Call `bind_runs`, and then `track_group` for each group.
    """

    def __init__(self, path: str | os.PathLike[str], mesh: Mesh | None, stack: ExitStack) -> None:
        """Create the directory, and lock it until `stack` exits."""
        self.path, self.mesh, file_names = Path(path), mesh, None
        self.is_writer = not is_multi_process(mesh) or jax.process_index() == 0
        if self.is_writer:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(filelock.Timeout):
                stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
                file_names = [file.name for file in self.path.glob(FILE_PATTERN.format("*"))]
                for partial_file in self.path.glob(
                    f".{FILE_PATTERN.format('*')}.*{TEMPORARY_SUFFIX}"
                ):
                    partial_file.unlink()  # left by a process that was killed while writing
        self.file_names = json.loads(self._broadcast_bytes(json.dumps(file_names).encode()))
        if self.file_names is None:
            raise ValueError(
                f"Checkpoint directory {self.path} is locked by another process. Wait for that "
                "process to exit, or pass a different `checkpoint` path."
            )
        self.saved_metadata = (
            self._read_file(self.file_names[0]).metadata if self.file_names else {}
        )
        self.was_shuffled = self.saved_metadata["facts"]["shuffle"] if self.file_names else True

    def bind_runs(self, runs: Sequence[RunConfig], groups: list[list[int]]) -> list[list[int]]:
        """Check that any saved files belong to `runs`. Return the saved groups, else `groups`."""
        self.fingerprint = compute_fingerprint(runs)
        source = runs[0].job.source
        self.groups = self.saved_metadata.get("groups", groups)
        is_streamed = isinstance(source, MemoryMappedDataSource)
        groups_by_file = {
            FILE_PATTERN.format(index): group for index, group in enumerate(self.groups)
        }
        for file_name in self.file_names:
            stored = self._read_file(
                file_name
            )  # `track_group` reads it again, to hold one file in memory
            if differences := describe_differences(stored, self.fingerprint, is_streamed):
                raise ValueError(
                    f"The checkpoint in {self.path} was made with {differences}. Repeat the "
                    "original call, or pass a different `checkpoint` path. It was not modified."
                )
            config = runs[groups_by_file[file_name][0]].job.loop_config
            saved_step = stored.arrays["step"]
            if saved_step > config.stop_step:
                raise ValueError(
                    f"The checkpoint in {self.path} has trained {len(stored.arrays['entries'])} "
                    f"epochs ({saved_step - config.start_step} steps), more than the requested "
                    f"{config.stop_step - config.start_step} steps. epochs and steps are totals, "
                    "so request at least as many."
                )
        if (
            self.mesh
            and not source.shard_batches
            and any(len(group) % self.mesh.size for group in self.groups)
        ):
            raise ValueError(
                f"The checkpoint in {self.path} has groups of {len(self.groups[0])} runs, which "
                f"cannot be sharded over {self.mesh.size} devices. Use the original mesh, or none."
            )
        return self.groups

    def track_group(
        self, group_index: int, driver: Driver, calls: Iterator[None]
    ) -> Iterator[None]:
        """Restore any saved state into `driver`. Then yield from `calls`, and save at intervals."""
        file_name = FILE_PATTERN.format(group_index)
        if file_name in self.file_names:
            restore_group(driver, self._read_file(file_name))
        first_step = driver.history.step
        save_time = time.monotonic() + constants.SAVE_INTERVAL_SECONDS
        for _ in calls:
            yield
            if (start_time := time.monotonic()) >= save_time:
                self.save_group(file_name, driver)
                min_interval = (time.monotonic() - start_time) / constants.MAX_SAVE_TIME_FRACTION
                save_time = time.monotonic() + max(constants.SAVE_INTERVAL_SECONDS, min_interval)
        if driver.history.step > first_step:
            self.save_group(file_name, driver)

    def save_group(self, file_name: str, driver: Driver) -> None:
        if self.is_writer:
            contents = serialize_group(driver, self.fingerprint, self.groups)
            write_archive(self.path / file_name, "checkpoint", *contents)

    def _read_file(self, file_name: str) -> Archive:
        path = self.path / file_name
        return read_archive(
            path, "checkpoint", self._broadcast_bytes(path.read_bytes() if self.is_writer else b"")
        )

    def _broadcast_bytes(self, content: bytes) -> bytes:
        """Return the `content` of process 0."""
        return bytes(all_gather(np.frombuffer(content, np.uint8), self.mesh)[0])
