"""A progress bar on standard error that shows the cost."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from jaxnn.training import constants
from jaxnn.training.config import LoopConfig
from jaxnn.training.loop.driver import Driver
from jaxnn.training.loop.history import COST


@contextmanager
def show_progress(
    configs: Sequence[LoopConfig], enabled: bool | None
) -> Iterator[Callable[[int, Driver], None]]:
    """Yield a function that reports the progress of the group with a given index in `configs`.

    With `enabled=None`, the bar appears in a terminal or a notebook after a short delay.
    """
    is_interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (is_interactive if enabled is None else enabled):
        yield lambda group_index, driver: None
        return
    from tqdm import tqdm

    step_counts = [0] * len(configs)

    def report_progress(group_index: int, driver: Driver) -> None:
        history, config = driver.history, driver.config
        step = config.stop_step if driver.stopping.is_finished else history.step
        step_counts[group_index] = step - config.start_step
        cost_sum, row_count = history.open_epoch_sums[:, 0]
        cost = history.entries[-1][COST, 0] if history.entries else cost_sum / max(1, row_count)
        with bar.get_lock():
            bar.set_postfix_str(f"cost {cost:.4g}", refresh=False)
            bar.update(sum(step_counts) - bar.n)

    with tqdm(
        total=sum(config.stop_step - config.start_step for config in configs),
        desc="training",
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        delay=0 if enabled else constants.PROGRESS_DELAY_SECONDS,
        leave=bool(enabled),
        mininterval=0.25,
    ) as bar:
        yield report_progress
