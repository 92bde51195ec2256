"""Wide tables and free text, on which a network alone does far worse than a linear model."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import jaxnn
from jaxnn.tabular.inputs import build_training_table, to_table
from jaxnn.tabular.linear.fitting import fit_linear_model
from jaxnn.tabular.linear.tfidf import count_terms
from jaxnn.tabular.tasks import Task
from tests.frames import ignore_column_warnings, make_classifier, make_regressor, make_reviews

pytestmark = ignore_column_warnings


@pytest.mark.slow
def test_rare_sparse_columns_are_learned(rng):
    ids, effects = rng.integers(1500, size=7500), rng.normal(size=1500)
    x = sparse.csr_array((np.ones(7500), (np.arange(7500), ids)), (7500, 1500))
    seen = np.unique(ids)
    assert make_regressor().fit(x, effects[ids]).score(np.eye(1500)[seen], effects[seen]) > 0.95


@pytest.mark.slow
def test_hashed_matrix_of_a_million_columns_matches_logistic_regression(tmp_path):
    frame, y = make_reviews(1500)
    x = HashingVectorizer().transform(frame["review"])
    jaxnn.save(make_classifier().fit(x[:1000], y[:1000]), tmp_path / "model")
    model = jaxnn.load(tmp_path / "model")
    peer_accuracy = LogisticRegression().fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])
    assert x.shape[1] == 2**20 and model.score(x[1000:], y[1000:]) > peer_accuracy - 0.02


@pytest.mark.slow
def test_few_informative_columns_are_found_among_many(rng):
    x = rng.normal(size=(1300, 600)) * rng.uniform(0.1, 100, 600)
    signal = (x / x.std(axis=0))[:, -3:] @ [2, -2, 1]
    x[0, -1] = 1e9
    y = signal + rng.normal(size=1300)
    # The best possible score is 0.9 in both cases.
    assert make_regressor().fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.8
    assert make_classifier().fit(x[:300], y[:300] > 0).score(x[300:], y[300:] > 0) > 0.84


@pytest.mark.slow
def test_free_text_matches_tfidf_and_can_be_saved_but_not_exported(tmp_path):
    frame, y = make_reviews(3000)
    train, test = frame[:1500], frame[1500:]
    model = make_classifier().fit(train[["review"]], y[:1500])
    peer = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(train["review"], y[:1500])
    assert model.score(test, y[1500:]) >= peer.score(test["review"], y[1500:]) - 0.01
    assert model.columns_.loc["review", ["kind", "used"]].tolist() == ["words", True]
    jaxnn.save(model, tmp_path / "model")
    loaded, expected = jaxnn.load(tmp_path / "model"), model.predict_proba(test)
    np.testing.assert_array_equal(loaded.predict_proba(test), expected)
    uppercase = {"review": test["review"].iloc[0].upper() + " unheard-of!"}
    np.testing.assert_allclose(loaded.predict_proba(uppercase), expected[:1], atol=1e-5)
    assert b"term1" not in (tmp_path / "model").read_bytes()
    with pytest.raises(ValueError, match="words of 'review'"):
        jaxnn.export(model, tmp_path / "model.onnx")


@pytest.mark.slow
def test_informative_text_is_combined_with_numbers_and_uninformative_text_is_unused(rng):
    frame, is_positive = make_reviews(2000)
    frame["noise"] = rng.permutation(frame["review"])
    y = is_positive + frame["stars"] ** 2
    with pytest.warns(jaxnn.ColumnWarning, match="'noise' is not used"):
        model = make_regressor().fit(frame[:1500], y[:1500])
    assert model.columns_["used"].tolist() == [True, True, False]
    assert np.mean((model.predict(frame[1500:]) - y[1500:]) ** 2) < 0.75 * is_positive.var()


@pytest.mark.slow
def test_text_without_spaces_is_split_into_characters(rng):
    letters = np.array([chr(0x4E00 + i) for i in range(60)])[rng.integers(60, size=(900, 12))]
    frame, y = pd.DataFrame({"text": list(map("".join, letters))}), (letters < "丄").any(axis=1)
    assert make_classifier().fit(frame[:700], y[:700]).score(frame[700:], y[700:]) > 0.93


@pytest.mark.parametrize(
    "words",
    [("কাল", "কুল"), ("படம்", "பாடம்"), ("عَلِم", "عِلْم"), ("ก่", "ก้"), ("re\u0301sume", "re\u0300sume")],
)
def test_combining_marks_are_part_of_a_word(words):
    counts = count_terms(np.array(words, object), 1)
    assert counts.indptr.tolist() == [0, 1, 2] and counts.indices[0] != counts.indices[1]


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_linear_prediction_is_unbiased_if_weights_depend_on_the_features(rng, to_matrix):
    x = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < 0.2)
    y, weights = x[:, 0], np.where(x[:, 0] > 0, 20.0, 1)
    task = Task.fit(y, weights)
    table = build_training_table(to_table(to_matrix(x)), task, y, weights, None, None)
    model, out_of_fold_scores = fit_linear_model(table, np.arange(40), rng)
    for scores in model.compute_scores(table.rows), out_of_fold_scores:
        errors = table.task.decode(model.bias + model.gain * scores) - y
        assert abs(errors).mean() < 0.05  # The weighted mean of y is 0.5, and its mean is 0.
