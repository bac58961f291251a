"""
A pipeline and a search over gamma
==================================

``make demo`` runs this script. Each estimator goes into a ``Pipeline``, a grid search chooses
``gamma`` by the error on the worst 5% of rows, and the result is measured on held-out rows beside
scikit-learn's ordinary model. Both data sets come with scikit-learn.
"""

from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skeverywhere import PointwiseConstrainedClassifier, PointwiseConstrainedRegressor
from skeverywhere.metrics import tail_error, tail_scorer

ALPHA = 0.01
GAMMAS = [0, 1, 5, 25]  # 0 is the ordinary fit


def compare(title, ordinary, constrained, X, X_test, y, y_test):
    baseline = Pipeline([("scale", StandardScaler()), ("model", ordinary)]).fit(X, y)
    pipeline = Pipeline([("scale", StandardScaler()), ("model", constrained)])
    search = GridSearchCV(pipeline, {"model__gamma": GAMMAS}, scoring=tail_scorer(0.05)).fit(X, y)
    best = search.best_estimator_

    print(f"{title}\n{'=' * len(title)}")
    print("Cross-validated error on the worst 5% of rows:")
    for gamma, score in zip(GAMMAS, search.cv_results_["mean_test_score"], strict=True):
        print(f"  gamma {gamma:<3}{-score:8.4g}{'  <- chosen' * (gamma == best[-1].gamma)}")
    print(f"\n{f'On {len(y_test)} held-out rows':32}{'mean':>10}{'worst 5%':>10}{'score':>10}")
    for model in (baseline, best):
        mean, tail = (tail_error(model, X_test, y_test, fraction=share) for share in (1, 0.05))
        score = model.score(X_test, y_test)
        print(f"  {type(model[-1]).__name__:30}{mean:10.4g}{tail:10.4g}{score:10.3f}")
    print(f"\nCertificate, for the training rows:\n{best[-1].certificate_}\n")


# %%
# The ordinary models get the same penalty, so that ``gamma`` is the only difference.
X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
compare(
    "Diabetes progression: absolute error, and R2 as the score",
    Ridge(alpha=ALPHA * len(y) / 2),
    PointwiseConstrainedRegressor(alpha=ALPHA),
    *(X, X_test, y, y_test),
)

X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
compare(
    "Breast cancer: log loss, and accuracy as the score",
    LogisticRegression(C=1 / (ALPHA * len(y))),
    PointwiseConstrainedClassifier(alpha=ALPHA),
    *(X, X_test, y, y_test),
)

print(
    "A finite gamma shrinks the large training errors, and does not remove them. On small, noisy\n"
    "tables like these, the held-out gain is slight at best. For a hard bound that pays, see\n"
    "examples/applications/plot_surrogate.py."
)
