"""Estimators on tables of different containers, dtypes, scales and label types."""

import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
ROW_COUNT = 90
TABLE = pd.DataFrame(
    {
        "size": RNG.normal(size=ROW_COUNT).round(3),
        "count": np.where(RNG.random(ROW_COUNT) < 0.1, np.nan, RNG.integers(9, size=ROW_COUNT)),
        "colour": RNG.choice(["red", "green", "blue"], ROW_COUNT),
        "wet": RNG.integers(2, size=ROW_COUNT).astype(float),
    }
)
Y = (
    TABLE["size"] + 2 * (TABLE.colour == "red") + TABLE.wet + 0.1 * RNG.normal(size=ROW_COUNT)
).to_numpy()

NETWORK_REGRESSORS = ["EvolvedEnsembleRegressor", "EvolvedNetworkRegressor", "HybridGARegressor"]

TABLE_FACTORIES = {
    "nullable": lambda: TABLE.astype(
        {"size": "Float64", "count": "Int64", "colour": "string", "wet": "boolean"}
    ),
    "category": lambda: TABLE.astype({"colour": "category", "wet": bool}),
    "question marks": lambda: pd.read_csv(io.StringIO(TABLE.to_csv(index=False, na_rep="?"))),
    "padded text": lambda: TABLE.astype({"size": str}).assign(colour=" " + TABLE.colour),
    "shuffled index": lambda: TABLE.set_axis(RNG.permutation(ROW_COUNT)),
    "polars": lambda: (
        pl.DataFrame(TABLE.to_dict("list"))
        .fill_nan(None)
        .cast({"colour": pl.Categorical, "count": pl.Int32})
    ),
    "list": lambda: TABLE.to_numpy().tolist(),
    "object array": TABLE.to_numpy,
}


@pytest.mark.parametrize("representation", TABLE_FACTORIES)
def test_equivalent_table_representations_give_equal_predictions(make_estimator, representation):
    table = TABLE_FACTORIES[representation]()
    expected = make_estimator("EvolvedEnsembleRegressor").fit(TABLE, Y).predict(TABLE)
    np.testing.assert_array_equal(
        make_estimator("EvolvedEnsembleRegressor").fit(table, Y).predict(table), expected
    )


def test_fit_handles_constant_empty_and_date_columns_and_unseen_values(make_estimator, family):
    dates = pd.date_range("2020", periods=ROW_COUNT).to_numpy()
    table = TABLE.assign(constant=7.0, empty=np.nan, nothing=None, day=dates)
    with pytest.warns(UserWarning, match="'(empty|nothing)' is ignored"):
        model = make_estimator(family + "Regressor").fit(table, Y)
    assert model.score(table, Y) > 0.9
    unseen_rows = table[:3].assign(colour="pink", size=np.nan, constant=8.0, empty=1.0, day=pd.NaT)
    assert np.abs(model.predict(unseen_rows) - Y.mean()).max() < np.ptp(Y)


def test_fit_handles_more_columns_than_rows(make_estimator, family, rng):
    X = rng.normal(size=(20, 1)) + 0.3 * rng.normal(size=(20, 60))
    assert (
        make_estimator(family + "Regressor")
        .fit(X[:14], X[:14].mean(axis=1))
        .score(X[14:], X[14:].mean(axis=1))
        > 0.5
    )


@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
@pytest.mark.parametrize("scaled_variable", ["y", "column"])
def test_score_is_invariant_to_scale_and_shift(
    make_estimator, family, scaled_variable, factor, shift
):
    X = np.column_stack([TABLE["size"], Y - TABLE["size"]])
    y = Y * factor + shift if scaled_variable == "y" else Y
    X[:, 0] = X[:, 0] * factor + shift if scaled_variable == "column" else X[:, 0]
    assert make_estimator(family + "Regressor").fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.97


def test_predictions_are_finite_for_extreme_inputs(make_estimator, family):
    model = make_estimator(family + "Regressor").fit(TABLE, Y)
    extreme_rows = TABLE[:4].assign(size=[1e3, -1e12, 1e300, -1e300])
    assert np.isfinite(model.predict(extreme_rows)).all()


@pytest.mark.parametrize("name", NETWORK_REGRESSORS)
def test_fit_is_robust_to_one_outlier_in_a_column(make_estimator, name):
    table = TABLE.copy()
    table.loc[0, "size"] = 1e7
    assert make_estimator(name).fit(table[:70], Y[:70]).score(table[70:], Y[70:]) > 0.85


@pytest.mark.parametrize(
    "make_labels",
    [
        lambda codes: np.array(["low", "mid", "high"])[codes],
        lambda codes: pd.Series(codes).map({0: "x", 1: "y", 2: "z"}).astype("category"),
        lambda codes: pd.Series(codes * 10, dtype="Int64"),
        lambda codes: pl.Series(codes > 0),
        lambda codes: [*codes[:-1], 99],
    ],
)
def test_classifier_predicts_labels_of_original_type(make_estimator, family, make_labels):
    labels = make_labels(np.digitize(Y, [0.5, 2]))
    model = make_estimator(family + "Classifier").fit(TABLE, labels)
    assert (model.predict(TABLE) == np.asarray(labels)).mean() > 0.75
    np.testing.assert_allclose(model.predict_proba(TABLE).sum(axis=1), 1)


def test_classifier_learns_twelve_classes(make_estimator, family, rng):
    labels = np.arange(240) % 12
    X = np.eye(12)[labels] + 0.1 * rng.normal(size=(240, 12))
    assert (
        make_estimator(family + "Classifier")
        .fit(X[:120], labels[:120])
        .score(X[120:], labels[120:])
        > 0.7
    )


def test_class_weight_and_sample_weight_affect_predictions(make_estimator, family, rng):
    X = rng.normal(size=(300, 1))
    is_rare_class = X[:, 0] + 1.5 * rng.normal(size=300) > 2.3
    unweighted, balanced = (
        make_estimator(family + "Classifier", class_weight=w).fit(X, is_rare_class)
        for w in (None, "balanced")
    )
    assert (
        balanced.predict(X)[is_rare_class].mean()
        > unweighted.predict(X)[is_rare_class].mean() + 0.25
    )
    has_high_weight = np.arange(300) < 100
    model = make_estimator(family + "Regressor").fit(
        X, np.where(has_high_weight, 1, -1) * X[:, 0], np.where(has_high_weight, 1e3, 1)
    )
    assert model.score(X[has_high_weight], X[has_high_weight, 0]) > 0.95


def test_multi_output_regressor_learns_from_partially_missing_targets(make_estimator, family, rng):
    X = rng.normal(size=(120, 2))
    expected = np.column_stack([X[:, 0] + X[:, 1], 1000 * X[:, 1] + 5000])
    y = expected.copy()
    y[:30, 0] = y[30:70, 1] = np.nan
    errors = make_estimator(family + "Regressor").fit(X, y).predict(X) - expected
    assert (errors.std(axis=0) < 0.15 * expected.std(axis=0)).all()


@pytest.mark.parametrize(
    ("table", "y", "message"),
    [
        (TABLE.replace({"count": {3.0: np.inf}}), Y, "'count' holds infinity"),
        (
            TABLE.assign(size=[*TABLE["size"][:-1], "1,5"]),
            Y,
            "'size' must hold numbers, but row 89 has '1,5'",
        ),
        (TABLE, pd.Series([np.nan, *Y[1:]], name="price"), "'price' is missing"),
        (TABLE, TABLE.colour, "'colour' must hold numbers"),
        (TABLE, Y[1:], "y must have shape"),
        (TABLE[[]].assign(id=[f"r{i}" for i in range(ROW_COUNT)]), Y, "no column to learn from"),
    ],
)
def test_invalid_table_raises_and_preserves_previous_fit(make_estimator, table, y, message):
    model = make_estimator("BlendRegressor").fit(TABLE, Y)
    expected = model.predict(TABLE)
    with pytest.raises(ValueError, match=message):
        model.fit(table, y)
    np.testing.assert_array_equal(model.predict(TABLE), expected)


def test_errors_name_missing_or_invalid_column(make_estimator):
    model = make_estimator("BlendClassifier").fit(TABLE, Y > 1)
    with pytest.raises(ValueError, match="wet"):
        model.predict(TABLE.drop(columns="wet"))
    with pytest.raises(ValueError, match="'size' must hold numbers"):
        model.predict(TABLE.assign(size="large"))
    with pytest.raises(ValueError, match="'colour' is missing"):
        model.fit(TABLE, TABLE.colour.where(Y > 0))


def test_estimators_fit_raw_csv_files(make_estimator, raw_data):
    cars = pd.read_csv(raw_data / "auto_imports.csv", header=None).sample(frac=1, random_state=0)
    cars = cars[cars[25] != "?"]
    X, y = cars.iloc[:, :25], cars[25]
    assert (
        make_estimator("EvolvedEnsembleRegressor")
        .fit(X[:150], y[:150])
        .score(X[150:], y[150:].astype(float))
        > 0.8
    )
    horses = pd.read_csv(raw_data / "horse-colic.csv", header=None)
    assert (
        make_estimator("EvolvedEnsembleClassifier").fit(horses.iloc[:, :22], horses[23]).oof_score_
        > 0.78
    )


@pytest.mark.parametrize("name", NETWORK_REGRESSORS)
def test_outlier_targets_cause_warning_and_absolute_error_is_robust_to_them(make_estimator, name):
    outlier_y = np.where(np.arange(ROW_COUNT) < 2, -9999, Y)
    with pytest.warns(
        UserWarning, match='-9999 in row 0, -9999 in row 1.*"absolute_error"'
    ) as warning_records:
        make_estimator(name).fit(TABLE, outlier_y)
    assert warning_records[0].filename == __file__
    assert make_estimator(name, loss="absolute_error").fit(TABLE, outlier_y).score(TABLE, Y) > 0.95


@pytest.mark.parametrize("name", NETWORK_REGRESSORS)
def test_regressor_fits_small_cluster_of_large_values(make_estimator, name, rng):
    x = np.append(rng.uniform(1, 10, 186), rng.uniform(1000, 5000, 14))[:, None]
    assert make_estimator(name).fit(x, 2 * x[:, 0]).score(x[186:], 2 * x[186:, 0]) > 0.95


@pytest.mark.parametrize("name", NETWORK_REGRESSORS)
def test_regressor_fits_outlier_target_that_a_feature_explains(make_estimator, name):
    flagged = TABLE.assign(flag=np.arange(ROW_COUNT) < 2)
    with pytest.warns(UserWarning, match="500 in row 0"):
        model = make_estimator(name).fit(flagged, np.where(flagged.flag, 500, Y))
    assert model.predict(flagged[:2]).min() > 400


@pytest.mark.parametrize("name", NETWORK_REGRESSORS)
def test_noise_outputs_do_not_degrade_noise_free_output(make_estimator, name, rng):
    X = rng.uniform(-1, 1, (300, 2))
    y = np.column_stack([np.sin(3 * X[:, 0]) + X[:, 1] ** 2, rng.normal(size=(300, 2))])
    errors = make_estimator(name).fit(X[:150], y[:150]).predict(X[150:]) - y[150:]
    assert errors[:, 0].std() < 0.1
    assert errors[:, 1:].std() < 1.15


def test_classifier_predicts_base_rate_of_random_rare_class(make_estimator, family, rng):
    X = rng.normal(size=(450, 3))
    model = make_estimator(family + "Classifier").fit(X[:150], np.arange(150) < 12)
    assert model.predict_proba(X[150:])[:, 1].mean() == pytest.approx(0.08, abs=0.025)


@pytest.mark.parametrize("values", [["<0.1", *np.arange(19) / 7], ["1,5", *np.arange(89) % 9]])
def test_fit_rejects_numeric_column_with_unparsable_value(make_estimator, values):
    with pytest.raises(ValueError, match="'dose' must hold numbers"):
        make_estimator("BlendRegressor").fit(pd.DataFrame({"dose": values}), Y[: len(values)])


@pytest.mark.parametrize(
    "values",
    [
        [f"{i / 7:.2f} kg" for i in range(ROW_COUNT)],
        pd.date_range("2024", periods=ROW_COUNT).strftime("%d/%m/%Y").tolist(),
    ],
)
def test_fit_parses_units_and_day_first_dates(make_estimator, values):
    table = pd.DataFrame({"dose": values})
    assert (
        make_estimator("HybridGARegressor")
        .fit(table, np.arange(ROW_COUNT))
        .score(table, np.arange(ROW_COUNT))
        > 0.99
    )


def test_fit_parses_iso_dates_and_reads_few_numeric_texts_as_labels(make_estimator):
    days = pd.date_range("2020", periods=ROW_COUNT)
    table = pd.DataFrame({"day": days, "doors": ["2", "3", "4", "4", "4", "5more"] * 15})
    model = make_estimator("BlendRegressor").fit(table, np.arange(ROW_COUNT))
    as_text = table.assign(day=days.strftime("%Y-%m-%d"))
    np.testing.assert_array_equal(
        make_estimator("BlendRegressor").fit(as_text, np.arange(ROW_COUNT)).predict(as_text),
        model.predict(table),
    )
    assert "doors=5more" in model.encoder_.feature_names


def test_missing_value_or_unseen_label_increases_predicted_std(make_estimator):
    model = make_estimator("EvolvedEnsembleRegressor").fit(TABLE, Y)
    baseline_std = model.predict(TABLE, return_std=True)[1]
    for change in ({"size": np.nan}, {"colour": "pink"}):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            actual_std = model.predict(TABLE.assign(**change), return_std=True)[1]
        assert (actual_std > 2 * np.median(baseline_std)).all()
