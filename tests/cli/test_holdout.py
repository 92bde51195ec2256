"""The test rows that `jaxnn fit` selects for each kind of file."""

import numpy as np
import pandas as pd
import pytest

from jaxnn.cli.arguments import build_parser
from jaxnn.cli.dataset import Dataset
from jaxnn.cli.holdout import select_holdout

DAYS = pd.date_range("2021-01-01", periods=100)


@pytest.fixture
def split_frame(write_csv, rng):
    def select_for_columns(columns, options=""):
        frame = pd.DataFrame(columns)
        noise = {name: rng.normal(size=len(frame)) for name in ("x", "y") if name not in frame}
        command = f"fit {write_csv(frame.assign(**noise))} --target y -o model {options}"
        args = build_parser().parse_args(command.split())
        dataset = Dataset(args)
        return select_holdout(dataset, args), dataset.notes

    return select_for_columns


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("when", DAYS, ""),
        ("when", DAYS[::-1].strftime("%d/%m/%Y"), ""),
        ("when", DAYS, "--ignore when"),
        ("when", np.tile(DAYS[:50], 2), ""),
        ("year", 2000 + np.arange(100) // 5, ""),
        ("Fiscal Year", np.tile(np.arange(2024, 1999, -1), 4), ""),
        ("year", np.tile(np.arange(2000, 2025), 4), "--ignore year"),
        ("year", np.tile(np.arange(2020, 2025), 20), "--time year"),
        ("wave", np.arange(100) // 80, "--time wave"),
        ("age", np.random.default_rng(0).permutation(100), "--time age"),
    ],
)
def test_latest_rows_are_held_out(split_frame, name, times, options):
    holdout, _ = split_frame({name: times}, options)
    assert f"the latest by column {name!r}" in holdout.description
    timestamps = pd.to_datetime(pd.Series(times), dayfirst=True)
    assert holdout.is_test.sum() == 20
    assert timestamps[~holdout.is_test].max() < timestamps[holdout.is_test].min()


@pytest.mark.parametrize(
    ("columns", "options", "has_note"),
    [
        ({"day": np.random.default_rng(0).permutation(DAYS)}, "", True),
        ({"year": np.tile(np.arange(2020, 2025), 20)}, "", True),
        ({"days_per_year": range(100)}, "", False),
        ({"month": np.arange(100) % 12 + 1}, "", False),
        ({"left": [*DAYS[:20], *[None] * 80]}, "", False),
        ({"day": DAYS}, "--random-split", False),
        ({"day": DAYS, "y": ["a"] * 85 + ["b"] * 15}, "", False),
    ],
)
def test_rows_without_a_usable_time_order_are_split_at_random(
    split_frame, columns, options, has_note
):
    holdout, notes = split_frame(columns, options)
    assert holdout.kind == "random" and "timestamps" not in holdout.fit_arguments
    assert any("add --time" in note for note in notes) == has_note


def test_requested_time_with_a_constant_early_target_is_rejected(split_frame):
    with pytest.raises(ValueError, match="constant in the earlier rows by 'day'"):
        split_frame({"day": DAYS, "y": ["a"] * 85 + ["b"] * 15}, "--time day")


def test_time_order_is_kept_for_training_with_a_test_file(split_frame):
    holdout, _ = split_frame({"day": DAYS}, "--test next.csv")
    assert not holdout.is_test.any() and holdout.time_column == "day"


def test_duplicates_and_groups_stay_on_one_side(split_frame, rng):
    users = rng.permutation(np.arange(300) % 60)
    frame = pd.DataFrame(rng.normal(size=(60, 5))[users], columns=list("abcxy"))
    by_duplicates, _ = split_frame(frame)
    assert "240 duplicate rows kept beside their originals" in by_duplicates.description
    by_groups, _ = split_frame(frame.assign(a=rng.normal(size=300), user=users), "--group user")
    assert by_groups.kind == "group"
    for holdout in by_duplicates, by_groups:
        assert holdout.is_test.sum() == 60 and len(set(users[~holdout.is_test])) == 48


@pytest.mark.parametrize("flag", ["--weight", "--group", "--time"])
def test_empty_unnamed_column_cannot_have_a_role(split_frame, flag):
    with pytest.raises(ValueError, match=f"{flag} names the column .* which has no values"):
        split_frame({"size": np.arange(100) % 7, "": None}, f"{flag} 1")


def test_empty_unnamed_column_can_be_ignored(split_frame):
    holdout, _ = split_frame({"size": np.arange(100) % 7, "": None}, "--ignore 1")
    assert holdout.is_test.sum() == 20


def test_zero_weights_and_sentinels_get_separate_notes(split_frame):
    columns = {"size": [-999] * 3 + [*range(97)], "w": [1] * 98 + [0, 0]}
    _, notes = split_frame(columns, "--weight w")
    assert notes[0].startswith("-999 is the only negative value in 'size'")
    assert notes[1:] == ["leaving out 2 rows with a weight of 0"]
