"""Threads, signals and forks of the current process."""
