"""Baseline models from other libraries, with standard preprocessing."""

from importlib import import_module

from sklearn import ensemble, neural_network, svm
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

PEERS = ("mlp", "mlp_tuned", "svm_tuned", "extra_trees", "hist_gb", "catboost")
# These need PyTorch and pytabkit, so they run only if --model selects them.
TORCH_PEERS = ("realmlp", "tabm")

_MLP_GRID = {
    "hidden_layer_sizes": [(10,), (32, 16)],
    "activation": ["tanh", "relu"],
    "alpha": [0.01, 0.3, 3],
}
_SVM_GRID = {"C": [1, 10, 100], "gamma": [0.01, 0.05, 0.25]}


def make_peer(name, task):
    """Return the peer in a pipeline with imputation, one-hot encoding and standardisation."""
    numeric_pipeline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = ColumnTransformer(
        [("numbers", numeric_pipeline, make_column_selector(dtype_include="number"))],
        remainder=OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False),
    )
    if task == "classification":
        return make_pipeline(encoder, _make_estimator(name, "Classifier"))
    model = make_pipeline(encoder, _make_estimator(name, "Regressor"))
    return TransformedTargetRegressor(model, transformer=StandardScaler())


def _make_pytabkit_estimator(name, kind):
    """Classifiers stop early on log loss, without label smoothing, as probabilities are scored."""
    settings = {"device": "cpu", "n_threads": 1, "random_state": 0, "verbosity": 0}
    if kind == "Classifier":
        settings["val_metric_name"] = "cross_entropy"
        settings |= {"use_ls": False} if name == "realmlp" else {}
    family = {"realmlp": "RealMLP_TD", "tabm": "TabM_D"}[name]
    return getattr(import_module("pytabkit"), f"{family}_{kind}")(**settings)


def _make_estimator(name, kind):
    mlp = getattr(neural_network, f"MLP{kind}")
    folds = KFold(3, shuffle=True, random_state=0)
    match name, kind:
        case "mlp", _:
            return mlp(max_iter=1000, random_state=0)
        case "mlp_tuned", _:
            scoring = "neg_log_loss" if kind == "Classifier" else None
            model = mlp(solver="lbfgs", max_iter=300, random_state=0)
            return GridSearchCV(model, _MLP_GRID, cv=folds, scoring=scoring, error_score=-1e9)
        case "svm_tuned", "Regressor":
            return GridSearchCV(svm.SVR(epsilon=0.05), _SVM_GRID, cv=folds)
        case "svm_tuned", "Classifier":
            # CalibratedClassifierCV would reject a class with fewer rows than folds.
            model = svm.SVC(probability=True, random_state=0)
            return GridSearchCV(
                model, _SVM_GRID, cv=folds, scoring="neg_log_loss", error_score=-1e9
            )
        case "catboost", _:
            booster = getattr(import_module("catboost"), f"CatBoost{kind}")
            return booster(thread_count=1, verbose=0, allow_writing_files=False)
        case "realmlp" | "tabm", _:
            return _make_pytabkit_estimator(name, kind)
        case "extra_trees", _:
            return getattr(ensemble, f"ExtraTrees{kind}")(300, random_state=0)
    return getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
