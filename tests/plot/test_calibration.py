import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from deap_nn import HybridGAClassifier, plot


def plot_calibration(*arguments, **options):
    """Return the axes, the points of each calibration curve, and the legend's labels."""
    ax = plot.predictions(*arguments, ax=Figure().subplots(), **options)
    ax.figure.canvas.draw()
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    return ax, [line.get_xydata() for line in ax.lines[1:]], labels


@pytest.fixture
def imbalanced_data(rng):
    X = rng.normal(size=(20_000, 1))
    return X, rng.random(len(X)) < expit(0.5 * X[:, 0] - 3.5)


def test_only_calibrated_classifier_lies_on_diagonal(imbalanced_data):
    ax, [curve], _ = plot_calibration(
        LogisticRegression().fit(*imbalanced_data), *imbalanced_data, coverage=0.99
    )
    low, high = np.array(ax.collections[0].get_segments())[:, :, 1].T
    assert ((low < curve[:, 0]) & (curve[:, 0] < high)).all()
    assert ax.get_xlim() == ax.get_ylim()
    assert ax.get_xlim()[1] < 0.5
    ax, [curve], _ = plot_calibration(
        LogisticRegression(class_weight="balanced").fit(*imbalanced_data), *imbalanced_data
    )
    assert (curve[:, 1] < curve[:, 0] / 2).all()


def test_calibration_has_one_curve_per_class_and_omits_unlabelled_rows(rng):
    X = rng.normal(size=(90, 3))
    y = pd.Series(np.array(["$\\oops{$", "<b>", "_c"])[X.argmax(axis=1)], dtype="string")
    model = HybridGAClassifier(hidden=2, decay=1, generations=0, random_state=0).fit(X, y)
    _, curves, labels = plot_calibration(model, X, y.where(y.index >= 10))
    assert [label.split(":")[0] for label in labels] == ["\\$\\oops{\\$", "<b>", "_c"]
    ax, [last], _ = plot_calibration(model.model_, X[10:], y[10:], output=2, coverage=None)
    assert_allclose(last, curves[2])
    assert not ax.collections


def test_multilabel_calibration_has_one_curve_per_label(rng):
    X = rng.normal(size=(60, 2))
    y = (X > 0).astype(int)
    model = HybridGAClassifier(hidden=2, decay=1, generations=0, random_state=0).fit(X, y)
    auc_scores = [float(label.split()[-1]) for label in plot_calibration(model, X, y)[2]]
    assert_allclose(auc_scores, [1, 1], atol=0.05)


def test_calibration_rejects_invalid_labels_and_models(imbalanced_data):
    X, y = imbalanced_data[0][:300], imbalanced_data[1][:300]
    model = LogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="each of 300 rows"):
        plot_calibration(model, X, y[:5])
    with pytest.raises(ValueError, match="some of the model's classes"):
        plot_calibration(model, X, ["yes"] * 300)
    with pytest.raises(TypeError, match="with predict_proba"):
        plot_calibration(SVC().fit(X, y), X, y)


@pytest.mark.parametrize("rare_label", ["fault", "scrap"])
def test_calibration_plots_rare_class_regardless_of_label_order(rng, rare_label):
    X = rng.normal(size=(3000, 1))
    y = np.where(rng.random(len(X)) < expit(0.5 * X[:, 0] - 3.5), rare_label, "ok")
    ax = plot.predictions(LogisticRegression().fit(X, y), X, y, ax=Figure().subplots())
    [label] = ax.get_legend().get_texts()
    assert label.get_text().startswith(rare_label)
    assert ax.get_xlim()[1] < 0.5
