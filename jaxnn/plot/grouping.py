"""Grouping of a sweep's runs by configuration, with a legend label for each group."""

from collections.abc import Hashable

from jaxnn.training.runs import Run


def get_settings(run: Run) -> dict[str, object]:
    """Return the run's grid settings, architecture and network index, in order of precedence."""
    fallbacks = {**run.architecture, "network": run.network}
    return run.settings | {name: fallbacks[name] for name in fallbacks if name not in run.settings}


def format_setting(runs: list[Run], name: str) -> dict[Run, str]:
    """Format each run's value of the setting `name`, so that distinct values get distinct text."""
    values = (get_settings(run).get(name) for run in runs)
    keys = [value if isinstance(value, Hashable) else repr(value) for value in values]
    for precision in 4, 8, 17:
        texts = {
            key: f"{key:.{precision}g}" if isinstance(key, float) else getattr(key, "__name__", key)
            for key in keys
        }
        if len(set(map(str, texts.values()))) == len(texts):
            return {run: str(texts[key]) for run, key in zip(runs, keys, strict=True)}
    # Objects with the same name, such as two schedules, are numbered.
    return {
        run: f"{texts[key]} {list(texts).index(key) + 1}"
        for run, key in zip(runs, keys, strict=True)
    }


def group_runs(runs: list[Run], x_setting: str) -> dict[str, list[Run]]:
    """Group the runs that differ only in their seed and in `x_setting`, which may be empty.

    Each key is a label that names the distinguishing settings.
    """
    labels, x_texts = dict.fromkeys(runs, ""), format_setting(runs, x_setting)

    def count_points(run_labels: dict[Run, str]) -> int:
        return len({(x_texts[run], run_labels[run]) for run in runs})

    for name in get_settings(runs[0]):
        texts = format_setting(runs, name)
        longer_labels = {run: f"{labels[run]}, {name}={texts[run]}" for run in runs}
        # A setting is redundant if earlier ones determine it, as `sizes` determines `parameters`.
        if count_points(longer_labels) > count_points(labels):
            labels = longer_labels
    return {
        label.removeprefix(", "): [run for run in runs if labels[run] == label]
        for label in dict.fromkeys(labels.values())
    }
