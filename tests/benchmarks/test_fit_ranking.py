import numpy as np

from benchmarks.fit_ranking import UNIT_FEATURES, Example, fit_weights


def test_fit_is_deterministic_and_weights_only_the_feature_that_marks_the_evidence():
    is_evidence = (np.arange(30) == 7).astype(float)
    features = dict.fromkeys(UNIT_FEATURES, is_evidence) | {"misleading": 1 - is_evidence}
    examples = [Example(features, np.full(30, 200.0), [np.array([7])], weight=1)]
    weights = fit_weights(examples)
    assert weights == fit_weights(examples)
    assert weights == dict.fromkeys(UNIT_FEATURES, 0.333) | {"misleading": 0}
