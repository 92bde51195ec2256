"""A distilled network imitates its ensemble. tests/serialization covers its files."""

from copy import copy

import numpy as np
import pytest

from tests.frames import fit_mixed_table, get_mixed_model, make_classifier, make_mixed_table


@pytest.mark.slow
def test_distilled_regressor_matches_the_ensemble():
    teacher, student = get_mixed_model("regression"), get_mixed_model("distilled")
    frame, y = make_mixed_table(seed=1)
    assert len(student.params_) == 1 and len(teacher.params_) == 2
    errors = [(model.predict(frame) - 1e12 - y).std() for model in (student, teacher)]
    assert errors[0] < 1.02 * errors[1]
    assert (student.predict(frame) - teacher.predict(frame)).std() < 0.03 * y.std()
    differences = student.predict_interval(frame) - teacher.predict_interval(frame)
    assert abs(differences).mean() < 0.03 * y.std()
    assert abs(student.explain(frame[:50]) - teacher.explain(frame[:50])).mean() < 0.02 * y.std()
    with pytest.raises(ValueError, match="distill=True keeps one network"):
        copy(student).set_params(distill=False).predict(frame, return_std=True)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["int", "labels"])
def test_distilled_classifier_matches_the_ensemble(task):
    frame, y = make_mixed_table()
    targets = (y // 2).astype(int) if task == "int" else np.c_[y > 2, y > 4]
    student = fit_mixed_table(make_classifier(distill=True), frame, targets)
    frame, _ = make_mixed_table(seed=1)
    differences = student.predict_proba(frame) - get_mixed_model(task).predict_proba(frame)
    assert abs(differences).mean() < 0.01
