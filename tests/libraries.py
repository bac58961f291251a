"""Small models of other libraries, each with the rows that it was fitted on."""

from functools import cache

import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from sklearn import ensemble, linear_model, tree
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

rng = np.random.default_rng(0)
N = 400
PLAIN = pd.DataFrame(
    {
        "income": rng.normal(size=N),
        "net debt": rng.normal(size=N).round(0),
        "sex": rng.integers(2, size=N),
        "code": rng.integers(6, size=N),
    }
)
JOB = pd.Categorical.from_codes(PLAIN["code"], ["é", "d", "c", "b", "a", "f", "unused"])
GAPS = PLAIN.assign(**{"net debt": PLAIN["net debt"].mask(rng.random(N) < 0.15)})
MIXED = GAPS.assign(
    code=pd.Series(JOB).cat.rename_categories({"é": "e"}).mask(rng.random(N) < 0.1),
    sex=pd.Categorical.from_codes(PLAIN["sex"], ["m", "f"], ordered=True),
)
TEXT = GAPS.assign(code=np.asarray(JOB))
TARGET = (
    np.sin(2 * PLAIN["income"])
    + PLAIN["income"] * (0.3 + 0.5 * PLAIN["sex"])
    + GAPS["net debt"].fillna(2).abs() * 0.5
    + PLAIN["code"].isin([0, 3])
    + rng.normal(0, 0.3, N)
).to_numpy()
COUNTS, TWO = np.exp(TARGET / 2), np.where(TARGET > 0.8, "yes", "no")
BITS, THREE = (TARGET > 0.8).astype(int), np.digitize(TARGET, [0.2, 1.4])
BOTH = np.column_stack([TARGET, TARGET + PLAIN["sex"]])


def light(kind=lgb.LGBMRegressor, **options):
    small = {"n_estimators": 6, "num_leaves": 8, "learning_rate": 0.4, "min_child_samples": 5}
    return kind(**small | options, min_data_per_group=5, cat_smooth=1, verbose=-1, n_jobs=1)


def extreme(kind=xgb.XGBRegressor, **options):
    return kind(**{"n_estimators": 6, "max_depth": 3} | options, n_jobs=1)


def histogram(kind=ensemble.HistGradientBoostingRegressor, **options):
    return kind(**{"max_iter": 6, "max_leaf_nodes": 8, "learning_rate": 0.4} | options)


def small(kind, **options):
    size = {"n_estimators": 4} if "n_estimators" in kind().get_params() else {}
    return kind(**size | {"max_depth": 4, "random_state": 0} | options)


def encoded(model, encoder=None, **options):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    parts = (encoder or OneHotEncoder(), ["code", "sex"]), (numbers, ["income", "net debt"])
    return make_pipeline(make_column_transformer(*parts, **options), model)


def squares(y, prediction):
    return prediction - y, np.ones_like(y)


def stopping(library):
    """The held-out targets are half as large, so the best round comes early."""
    held_out = {"eval_set": [(PLAIN, TARGET / 2 + TARGET.mean() / 2)]}
    if library is xgb:
        return held_out | {"verbose": False}
    if "eval_X" in lgb.LGBMRegressor.fit.__code__.co_varnames:
        held_out = dict(zip(["eval_X", "eval_y"], held_out["eval_set"][0], strict=True))
    return held_out | {"callbacks": [lgb.early_stopping(2, verbose=False)]}


FOREST = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}
TREES = {
    "tree": (small(tree.DecisionTreeRegressor), GAPS, TARGET),
    "tree of two classes": (small(tree.DecisionTreeClassifier), GAPS, TWO),
    "tree of two targets": (small(tree.ExtraTreeRegressor), PLAIN, BOTH),
    "forest": (small(ensemble.RandomForestRegressor, max_depth=None), GAPS, TARGET),
    "forest of two classes": (small(ensemble.RandomForestClassifier), GAPS, TWO),
    "extra trees of three": (small(ensemble.ExtraTreesClassifier), GAPS, THREE),
    "gradient": (small(ensemble.GradientBoostingRegressor, loss="huber"), PLAIN, TARGET),
    "gradient from zero": (small(ensemble.GradientBoostingClassifier, init="zero"), PLAIN, TWO),
    "gradient of three": (small(ensemble.GradientBoostingClassifier), PLAIN, THREE),
    "gradient encoded": (encoded(small(ensemble.GradientBoostingRegressor)), TEXT, TARGET),
    "histogram": (histogram(), MIXED, TARGET),
    "histogram poisson": (histogram(loss="poisson", categorical_features=["code"]), GAPS, COUNTS),
    "histogram on text": (histogram(categorical_features=["code"]), TEXT, TARGET),
    "histogram of three": (histogram(ensemble.HistGradientBoostingClassifier), MIXED, THREE),
    "lightgbm": (light(), MIXED, TARGET),
    "lightgbm on an array": (light(), GAPS.to_numpy(), TARGET),
    "lightgbm codes": (light(), GAPS, TARGET, {"categorical_feature": ["code"]}),
    "lightgbm of two": (light(lgb.LGBMClassifier), MIXED, TWO),
    "lightgbm of three": (light(lgb.LGBMClassifier), MIXED, THREE),
    "lightgbm sigmoid": (light(lgb.LGBMClassifier, sigmoid=2.0), PLAIN, TWO),
    "lightgbm poisson": (light(objective="poisson"), GAPS, COUNTS),
    "lightgbm zero": (light(zero_as_missing=True), GAPS, TARGET),
    "lightgbm no missing": (light(use_missing=False), GAPS, TARGET),
    "lightgbm stopped": (light(n_estimators=20), PLAIN, TARGET, stopping(lgb)),
    "lightgbm dart": (light(boosting_type="dart", skip_drop=0.0), GAPS, TARGET),
    "lightgbm forest": (light(lgb.LGBMClassifier, **FOREST), GAPS, TWO),
    "lightgbm custom": (light(objective=squares), GAPS, TARGET),
    "lightgbm offset": (light(), GAPS, TARGET, {"init_score": PLAIN["sex"] * 1.0}),
    "lightgbm searched": (
        GridSearchCV(encoded(light(), OrdinalEncoder()), {"lgbmregressor__reg_alpha": [0]}, cv=2),
        TEXT,
        TARGET,
    ),
    "xgboost": (extreme(enable_categorical=True), MIXED, TARGET),
    "xgboost of two": (extreme(xgb.XGBClassifier, enable_categorical=True), MIXED, BITS),
    "xgboost of three": (extreme(xgb.XGBClassifier), GAPS, THREE),
    "xgboost vectors": (extreme(multi_strategy="multi_output_tree"), GAPS, BOTH),
    "xgboost poisson": (extreme(objective="count:poisson"), GAPS, COUNTS),
    "xgboost zero": (extreme(missing=0, enable_categorical=True), MIXED, TARGET),
    "xgboost sparse": (encoded(extreme(), sparse_threshold=1.0), TEXT, TARGET),
    "xgboost stopped": (
        extreme(n_estimators=20, early_stopping_rounds=2),
        *(PLAIN, TARGET, stopping(xgb)),
    ),
    "xgboost dart": (extreme(booster="dart", rate_drop=0.5), GAPS, TARGET),
    "xgboost forest": (extreme(num_parallel_tree=2, subsample=0.7), GAPS, TARGET),
    "xgboost pruned": (extreme(tree_method="exact", max_depth=5, gamma=3.0), GAPS, TARGET),
}
LINES = {
    "least squares": (linear_model.LinearRegression(), PLAIN, TARGET),
    "ridge of two targets": (linear_model.Ridge(fit_intercept=False), PLAIN, BOTH),
    "lasso in float32": (linear_model.Lasso(0.01), PLAIN.astype("float32"), TARGET),
    "poisson": (encoded(linear_model.PoissonRegressor(alpha=0.01)), TEXT, COUNTS),
    "tweedie": (linear_model.TweedieRegressor(alpha=0.01), PLAIN, TARGET),
    "logistic": (encoded(linear_model.LogisticRegression()), TEXT, TWO),
    "logistic of three": (linear_model.LogisticRegression(), PLAIN, THREE),
    "ridge classifier": (linear_model.RidgeClassifier(), PLAIN, TWO),
}


@cache
def fitted(name):
    model, X, y, *options = (TREES | LINES)[name]
    return model.fit(X, y, **dict(*options)), X


def column(X, name):
    return name if hasattr(X, "columns") else list(PLAIN).index(name)


def label(model):
    """Name a class where a direction needs one."""
    return {"label": 2} if len(getattr(model, "classes_", ())) > 2 else {}
