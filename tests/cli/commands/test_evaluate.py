import numpy as np
import pytest
from sklearn import metrics

import jaxnn


def test_evaluate_matches_scikit_learn(cli, regressor, shops_path, shops):
    y_pred = cli("predict", regressor.model_path, shops_path).csv()["prediction"].astype(float)
    y_true = shops["price"].astype(float)
    document = cli("evaluate", regressor.model_path, shops_path, "--json").json()
    expected_rmse = metrics.root_mean_squared_error(y_true, y_pred)
    assert document["metrics"]["rmse"] == pytest.approx(expected_rmse)
    assert document["baseline"]["rmse"] == pytest.approx(y_true.std(ddof=0))
    keys = ["task", "target", "rows", "loss", "metrics", "baseline", "interval", "notes"]
    assert list(document) == keys


def test_evaluate_with_groups_matches_evaluate_model(cli, regressor, shops, write_csv):
    frame = shops.astype({"size": float, "price": float}).assign(day=np.arange(200) % 8)
    frame["price"] += frame["day"]
    arguments = "evaluate", regressor.model_path, write_csv(frame), "--json"
    interval = cli(*arguments, "--group", "day").json()["interval"]
    model = jaxnn.load(regressor.model_path)
    expected = jaxnn.evaluate_model(model, frame, frame["price"], groups=frame["day"])
    assert interval == pytest.approx(expected.confidence_interval)
    assert np.ptp(interval) > 3 * np.ptp(cli(*arguments).json()["interval"])


@pytest.mark.parametrize("unseen_count", [10, 200])
def test_unseen_labels_count_as_errors(cli, classifier, shops, write_csv, unseen_count):
    shops.loc[: unseen_count - 1, "grade"] = "1"
    result = cli("evaluate", classifier.model_path, write_csv(shops), "--json")
    assert result.json()["unseen_labels"] == {"1": unseen_count}
    assert result.json()["metrics"]["accuracy"] == pytest.approx(1 - unseen_count / 200)
    assert f"not trained on '1', which counts as an error in {unseen_count} test rows" in result.err
