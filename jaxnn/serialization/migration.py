"""Migration of model files from earlier format versions to the current one."""

import numpy as np

from jaxnn.storage.archive import Archive
from jaxnn.storage.networks import JsonObject

type Arrays = dict[str, np.ndarray]

# Version 1 did not count singleton levels, so this fraction of unseen levels causes no warning.
UNSEEN_LEVEL_FRACTION = 0.5
NOMINAL_ROW_COUNT = 1000  # Versions 1 and 2 did not store the number of training rows.


def migrate_model(archive: Archive) -> tuple[JsonObject, Arrays]:
    """Return the metadata and the arrays of a model file in the current format."""
    metadata, arrays, version = archive
    if "estimator" in metadata and version == 1:
        metadata, arrays = _migrate_from_version_1(metadata, arrays)
    if "estimator" in metadata and version <= 2:
        metadata, arrays = _migrate_from_version_2(metadata, arrays)
    return metadata, arrays


def _migrate_from_version_1(metadata: JsonObject, arrays: Arrays) -> tuple[JsonObject, Arrays]:
    fitted, arrays = metadata["fitted"], arrays | _build_column_statistics(metadata, arrays)
    if "classes_" in fitted:
        name, task = "classes", {"classes": fitted["classes_"], "doubt": fitted["doubt_"]}
        if fitted["label_dtype_"]:
            name, task = "labels", task | {"dtype": fitted["label_dtype_"]}
    else:
        name, task = "squared_error", {}
        arrays |= {f"task.{key}": arrays[f"target_{key}_"] for key in ("centre", "scale")}
    return metadata | {"estimator": name, "task": task, "columns": _build_columns(metadata)}, arrays


def _migrate_from_version_2(metadata: JsonObject, arrays: Arrays) -> tuple[JsonObject, Arrays]:
    """Add the arrays of version 3, with values that leave predictions and intervals unchanged."""
    missing_fractions = arrays["usual.gaps"]
    unknown, zeros = np.full(len(missing_fractions), np.nan), np.zeros(len(missing_fractions))
    is_text = [column.get("kind") in ("text", "raw") for column in metadata["columns"]]
    unseen_fractions = np.where(is_text, arrays["usual.odd"], np.nan)
    defaults = {
        "usual.smallest": zeros,
        "usual.anomalies": np.array([missing_fractions, unknown, unseen_fractions, zeros]),
        "usual.rows": np.array(NOMINAL_ROW_COUNT),
    }
    for index, column in enumerate(metadata["columns"]):
        if column.get("words"):
            defaults[f"words.{index}.marks"] = np.array(False)
    if "trend.slopes" in arrays:
        shape = metadata["network"]["inputs"] + 1, *arrays["trend.slopes"].shape
        defaults["trend.interactions"] = np.zeros(shape, np.float32)
    if "noise.ratios" in arrays:
        bounds = 0.0 if metadata["estimator"] == "poisson" else -np.inf, np.inf
        defaults["noise.bounds"] = np.tile(bounds, (arrays["noise.ratios"].shape[1], 1))
    return metadata | {"fitted": {"fit_decisions_": []} | metadata["fitted"]}, defaults | arrays


def _build_columns(metadata: JsonObject) -> list[JsonObject]:
    """Version 1 kept types and levels in the model, and formats in the command line's metadata.

    It did not record percent signs. Leaving `percent` unset parses them as that version did.
    """
    reading = _decode_dict(_decode_dict(metadata["fitted"].get("metadata_")).get("reading"))
    formats = {key: reading[key] for key in ("missing", "decimal", "day_first") if key in reading}
    file_columns = map(str, reading.get("columns", ()))
    file_kinds = dict(zip(file_columns, reading.get("kinds", ()), strict=True))
    columns = [formats | {"kind": kind} for kind in metadata["kinds"]]
    for index, levels in metadata["texts"]:
        columns[index]["levels"] = levels
        if metadata["names"] and file_kinds.get(metadata["names"][index]) == "raw":
            columns[index] |= {"kind": "raw", "missing": []}
    return columns


def _decode_dict(stored: object) -> JsonObject:
    """Return the string-keyed entries of a stored dict, or an empty dict for any other value."""
    pairs = stored.get("dict", ()) if isinstance(stored, dict) else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def _build_column_statistics(metadata: JsonObject, arrays: Arrays) -> Arrays:
    """Recover what the encoding shows of the training rows. Version 1 did not store ranges."""
    from jaxnn.schema.parsing import MISSING_LITERALS  # Loading a plain network needs no pandas.

    slot_columns, feature_slots = arrays["numbers.column"], arrays["features.smooth"]
    varying_columns = slot_columns[feature_slots[feature_slots < len(slot_columns)]]
    column_indices = np.arange(len(metadata["kinds"]))
    is_incomplete = np.isin(column_indices, slot_columns[arrays["features.flag"]])
    is_used = is_incomplete | np.isin(column_indices, varying_columns)
    unknown, unseen_fractions = np.full((2, len(column_indices)), np.nan)
    slot = len(slot_columns)
    for position, (index, levels) in enumerate(metadata["texts"]):
        is_used[index] = slot in arrays["features.match"]
        is_incomplete[index] = not {None, *MISSING_LITERALS}.isdisjoint(levels)
        unseen_fractions[index] = UNSEEN_LEVEL_FRACTION
        slot += arrays[f"texts.{position}"].shape[1]
    return {
        "usual.used": is_used,
        "usual.low": unknown,
        "usual.high": unknown,
        "usual.gaps": np.where(is_incomplete, np.nan, 0),
        "usual.odd": unseen_fractions,
    }
