"""scikit-learn's own checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from skeverywhere import PointwiseConstrainedClassifier, PointwiseConstrainedRegressor

ESTIMATORS = [
    PointwiseConstrainedRegressor(),
    PointwiseConstrainedClassifier(),
    PointwiseConstrainedRegressor(model="kernel"),
]


@parametrize_with_checks(ESTIMATORS)
def test_check(estimator, check):
    check(estimator)
