"""`TableEncoder`: containers, labels, date cycles, size limits and serialization."""

import pickle
import tracemalloc
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from deap_nn import HybridGARegressor, export, save
from deap_nn.migrations.columns import migrate_column_from_format_1, migrate_columns_from_format_2
from deap_nn.storage.columns import read_encoder, write_encoder
from deap_nn.tables import TableEncoder
from deap_nn.tables.frames import count_rows

pytestmark = pytest.mark.filterwarnings("error")

TABLE = pd.DataFrame(
    {
        "count": pd.array([1, None, 3, 8, 4, 4], "Int64"),
        "wet": pd.array([True, False, None, True, True, False], "boolean"),
        "site": pd.Categorical([7, 9, None, 7, 9, None]),
        "colour": pd.Categorical(["red", None, "blue", "red", None, "blue"]),
        "day": pd.to_datetime([0, 1, 2, None, 4, 5], unit="s", utc=True).tz_convert("Asia/Tokyo"),
        "wait": pd.to_timedelta([1, 2, 3, 4, None, 6], unit="s"),
    }
)
NAN = np.nan
EXPECTED_ENTRIES = [
    [1, 1, 0, 1, 0, 0, 0, 1, 0, 1],
    [NAN, 0, 0, 0, 1, 1, 0, 0, 1, 2],
    [3, NAN, 1, 0, 0, 0, 1, 0, 2, 3],
    [8, 1, 0, 1, 0, 0, 0, 1, NAN, 4],
    [4, 1, 0, 0, 1, 1, 0, 0, 4, NAN],
    [4, 0, 1, 0, 0, 0, 1, 0, 5, 6],
]
FRAME_FACTORIES = {
    "pandas": lambda: TABLE,
    "Arrow record batch": lambda: pa.RecordBatch.from_pandas(TABLE),
    "Arrow": lambda: pa.Table.from_pandas(TABLE),
    "Arrow in chunks": lambda: pa.concat_tables(map(pa.Table.from_pandas, (TABLE[:2], TABLE[2:]))),
    "pandas on Arrow": lambda: pa.Table.from_pandas(TABLE).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_pandas(TABLE.astype({"site": "string"}).astype({"site": "category"})),
}


def make_frame(values):
    return pd.DataFrame({"kind": values})


def read_format_2_encoder(columns):
    record = {"columns": columns, "named": False, "headers": None}
    return read_encoder(migrate_columns_from_format_2(record))


@pytest.mark.parametrize("library", FRAME_FACTORIES)
def test_all_data_frame_libraries_give_equal_entries(library):
    table = FRAME_FACTORIES[library]()
    encoder = TableEncoder.learn(table)
    assert count_rows(table) == 6
    assert encoder == TableEncoder.learn(TABLE) == pickle.loads(pickle.dumps(encoder))
    assert_array_equal(encoder.read(table), EXPECTED_ENTRIES)


def test_transform_imputes_and_flags_missing_values():
    encoder = TableEncoder.learn(TABLE)
    assert encoder.feature_names[:5] == [
        "count",
        "count=missing",
        "wet",
        "wet=missing",
        "site=missing",
    ]
    assert [feature.role for feature in encoder.features[:5]] == [*["number", "flag"] * 2, "label"]
    assert encoder.source_indices.tolist() == [0, 0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5]
    assert encoder.transform(TABLE)[1].tolist() == [4, 1, 0, 0, 0, 0, 1, 1, 0, 0, 1, 0, 2, 0]


@pytest.mark.parametrize(
    "convert", [sparse.csr_array, sparse.coo_matrix, np.ma.array, np.asfortranarray]
)
def test_all_matrix_types_give_equal_features(convert):
    X = np.arange(12.0).reshape(4, 3) % 5
    assert count_rows(convert(X)) == 4
    assert_array_equal(TableEncoder.learn(convert(X)).transform(convert(X)), X)


def test_transform_neither_copies_finite_array_nor_modifies_input():
    X = np.arange(12.0).reshape(4, 3)
    encoder = TableEncoder.learn(X)
    assert np.shares_memory(encoder.transform(X), X)
    X[0, 1] = np.nan
    assert encoder.transform(X)[0, 1] == 5.5
    assert np.argwhere(encoder.find_unseen(encoder.read(X))).tolist() == [[0, 1]]


def test_non_tabular_input_is_rejected():
    with pytest.raises(TypeError, match="Collect it"):
        count_rows(pl.LazyFrame({"a": [1]}))
    with pytest.raises(ValueError, match=r"2-dimensional|2D"):
        count_rows(pd.Series([1, 2]))
    with pytest.raises(TypeError, match="'kind' must hold numbers, but row 0"):
        TableEncoder.learn(make_frame([np.ones(2)] * 3))
    for name in "a", np.nan:
        with pytest.raises(ValueError, match=f"several columns named {name!r}"):
            count_rows(pd.DataFrame([[1, 2]], columns=[name, name]))


@pytest.mark.parametrize("names", [["a", "b"], [2019, 2020], [0, 1], [1, 0], [("a", 1), ("a", 2)]])
def test_read_rejects_different_or_reordered_columns(names):
    X = pd.DataFrame([[1.0, "2"]], columns=names)
    encoder = read_encoder(write_encoder(TableEncoder.learn(X)))
    assert encoder.named == (names[0] == "a")
    assert encoder.read(X).tolist() == encoder.read(X.to_numpy()).tolist() == [[1, 2]]
    for other in X, X.rename(columns=str):
        with pytest.raises(ValueError, match="order"):
            encoder.read(other.iloc[:, ::-1])
    with pytest.raises(ValueError, match="missing"):
        encoder.read(X.iloc[:, :1])
    with pytest.raises(ValueError, match="has 3 features"):
        encoder.read(np.ones((1, 3)))


def test_learn_uses_only_selected_rows_and_reports_original_row_index():
    X, rows = make_frame(["bad", "900", *map(str, range(30))]), np.arange(32) > 1
    assert TableEncoder.learn(X, rows).columns[0].fill == 14.5
    X.loc[9] = "worse"
    with pytest.raises(ValueError, match="row 9 has 'worse'"):
        TableEncoder.learn(X, rows)


def test_high_cardinality_column_is_ordinally_encoded():
    stores = [f"s{k:03}" for k in range(150)]
    encoder = TableEncoder.learn(make_frame(stores * 2))
    assert encoder.columns[0].categories == tuple(stores)
    entries = encoder.read(make_frame(["s149", "S007", "elsewhere", None]))
    assert encoder.compute_features(entries).tolist() == [[149], [7], [-1], [-1]]
    assert encoder.find_unseen(entries)[:, 0].tolist() == [False, False, True, True]
    assert len(TableEncoder.learn(make_frame(stores + stores[:100])).input_names) == 100


@pytest.mark.parametrize(("duplicate_count", "category_count"), [(0, 0), (3, 3), (101, 101)])
def test_learn_warns_about_identifier_column(duplicate_count, category_count):
    names = [f"id-{k}" for k in range(2500)]
    X = make_frame(names + names[:duplicate_count]).assign(size=1.0)
    with pytest.warns(UserWarning, match="'kind' is .*ignored"):
        encoder = TableEncoder.learn(X)
    assert len(encoder.columns[0].record.get("categories", ())) == category_count
    assert np.isfinite(encoder.transform(X)).all()


TWO_DAYS = pd.to_datetime(["2020-01-01", "2020-06-01"])
TWO_DURATIONS = pd.to_timedelta([1, 2], unit="D")


@pytest.mark.parametrize(
    ("training_labels", "test_labels"),
    [
        ([False, True], [0.0, 1.0]),
        ([0, 1], [False, True]),
        (["FALSE", "TRUE"], [False, True]),
        (["no", "yes"], [False, True]),
        (["00501", "02134"], [501, 2134]),
        ([0.1, 0.7], np.float32([0.1, 0.7])),
        (["New York", "Straße"], [" new\u00a0 york", "STRASSE"]),
        (["caf\u00e9", "x2"], ["cafe\u0301", "\uff58\uff12"]),
        (["None", "Some"], [None, "some"]),
        (TWO_DAYS.as_unit("ns"), TWO_DAYS.as_unit("s")),
        (TWO_DAYS.as_unit("us"), ["2020-01-01", "2020-06-01"]),
        (TWO_DAYS.date, TWO_DAYS.as_unit("ns")),
        (TWO_DAYS.tz_localize("UTC"), TWO_DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        (TWO_DURATIONS.as_unit("ns"), TWO_DURATIONS.astype(object)),
    ],
)
def test_read_matches_label_across_case_and_dtype(training_labels, test_labels):
    encoder = TableEncoder.learn(make_frame(pd.Categorical(training_labels)[[0, 1, 0, 1]]))
    assert_array_equal(encoder.read(make_frame(test_labels)), np.eye(2))


def test_categories_that_differ_only_in_case_stay_distinct():
    encoder = TableEncoder.learn(make_frame(["AB", "ab"] * 2))
    assert encoder.read(make_frame(["AB", "ab", "Ab"])).tolist() == [[1, 0], [0, 1], [0, 0]]


def test_read_warns_when_most_labels_are_unseen():
    encoder = TableEncoder.learn(make_frame(["a", "b"] * 2))
    encoder.read(make_frame(["x"]))
    encoder.read(make_frame(["a", "b", "x"] * 9))
    with pytest.warns(UserWarning, match="'kind' .* 6 of 9 rows, such as 'x'"):
        encoder.read(make_frame(["a", "x", "y"] * 3))


def test_memory_use_is_bounded_with_one_long_string():
    X = make_frame(["1 " * 50_000, *["ok", "late"] * 500])
    tracemalloc.start()
    TableEncoder.learn(X).transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [
        ("YS", 30, ()),
        ("QS", 12, ("season",)),
        ("ME", 36, ("season",)),
        ("W", 110, ("season",)),
        ("D", 10, ()),
        ("B", 100, ("weekday",)),
        ("D", 800, ("season", "weekday")),
        ("h", 20, ()),
        ("h", 500, ("weekday", "time of day")),
    ],
)
@pytest.mark.parametrize("zone", [None, "Europe/London", "America/Los_Angeles"])
def test_learn_selects_cycles_that_training_dates_cover(step, count, cycles, zone):
    dates = pd.date_range("2019", periods=count, freq=step, tz=zone)
    assert TableEncoder.learn(make_frame(dates)).columns[0].cycles == cycles


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/New_York", "dateutil/Europe/Berlin"])
def test_cycle_features_follow_local_time(zone):
    dates = pd.date_range("1968", periods=900, freq="29h", tz=zone)
    encoder = TableEncoder.learn(make_frame(dates))
    features = pd.DataFrame(encoder.transform(make_frame(dates)), columns=encoder.feature_names)
    assert_array_equal(features.filter(like="="), np.eye(7)[dates.day_of_week])
    for cycle, phases in (
        ("season", (dates.day_of_year - 1) / 365),
        ("time of day", dates.hour / 24),
    ):
        expected = np.c_[np.sin(2 * np.pi * phases), np.cos(2 * np.pi * phases)]
        assert_allclose(features.filter(like=cycle), expected, atol=0.04)
    assert not encoder.transform(make_frame([None]))[0, 1:].any()


def test_format_1_columns_keep_their_features_and_exact_label_matching():
    columns = [
        {"name": "day", "kind": "date", "fill": 0.0, "flags_missing": False},
        {"name": "id", "kind": "label", "categories": []},
        {"name": "kind", "kind": "label", "categories": ["a", "b"]},
    ]
    encoder = read_format_2_encoder(map(migrate_column_from_format_1, columns))
    rows = [["1970-01-02", "r1", "a"], [None, "r2", "B"]]
    assert encoder.transform(rows).tolist() == [[86_400, 1, 0], [0, 0, 0]]
    assert read_encoder(write_encoder(encoder)) == encoder


@pytest.mark.parametrize("missing_value", [None, np.nan, "n/a", pd.NaT])
def test_empty_column_is_ignored_with_warning(missing_value):
    with pytest.warns(UserWarning, match="'kind' is ignored: it is empty"):
        encoder = TableEncoder.learn(make_frame([missing_value] * 3).assign(size=[1, 2, 3]))
    assert encoder.transform(make_frame(["a remark"]).assign(size=4)).tolist() == [[4]]


@pytest.mark.parametrize(
    "make_label", [lambda k: uuid.UUID(int=k), lambda k: pd.Interval(k, k + 1)]
)
def test_hashable_objects_are_labels(make_label):
    X = make_frame([np.nan, make_label(0), make_label(1)] * 2)
    assert_array_equal(TableEncoder.learn(X).read(X[:3]), np.eye(3))


def test_struct_column_is_rejected_by_name():
    with pytest.raises(TypeError, match="'kind' has several values"):
        TableEncoder.learn(pl.DataFrame({"kind": [{"a": 1, "b": 2}] * 3}))


@pytest.mark.parametrize("sentinel", ["9999-12-31", "1970-01-01"])
def test_sentinel_date_does_not_add_season_cycle(sentinel):
    days = pd.date_range("2021", periods=180).strftime("%Y-%m-%d")
    encoder = TableEncoder.learn(make_frame([*days, *[sentinel] * 90]))
    assert encoder.columns[0].cycles == ("weekday",)


def test_read_rejects_naive_dates_after_aware_training_dates():
    days = pd.date_range("2021", periods=30, tz="America/New_York")
    encoder = TableEncoder.learn(make_frame(days))
    assert_array_equal(
        encoder.read(make_frame(days.tz_convert("UTC"))), encoder.read(make_frame(days))
    )
    assert np.isnan(encoder.read(make_frame([pd.NaT]))).all()
    with pytest.raises(ValueError, match="'kind' had a time zone"):
        encoder.read(make_frame(days.tz_localize(None)))


def load_exported_predict(model):
    namespace = {}
    exec(export.to_python(model), namespace)
    return namespace["predict"]


def fit_small_model(X, sample_weight=None):
    model = HybridGARegressor(2, population_size=2, generations=0, n_jobs=1, random_state=0)
    return model.fit(X, np.arange(len(X)) % 7, sample_weight)


# Midnight in Berlin, before and after the start of daylight saving time.
BERLIN_DAYS = pd.date_range("2024-01-01", periods=140, tz="Europe/Berlin")
AWARE_FORMATS = {
    "pandas": make_frame,
    "polars": lambda days: pl.from_pandas(make_frame(days)),
    "objects": lambda days: [[day] for day in days.to_pydatetime()],
    "offset text": lambda days: make_frame(days.astype(str)),
    "abbreviation text": lambda days: make_frame(days.strftime("%d %b %Y %H:%M %Z")),
    "zone name text": lambda days: make_frame(days.strftime("%Y-%m-%d %H:%M Europe/Berlin")),
}


@pytest.mark.parametrize("convert", AWARE_FORMATS.values(), ids=AWARE_FORMATS)
def test_weekdays_follow_daylight_saving_time_that_training_dates_lack(convert):
    model, X = fit_small_model(convert(BERLIN_DAYS[:60])), convert(BERLIN_DAYS)
    assert_array_equal(model.encode(X)[:, 1:], np.eye(7)[BERLIN_DAYS.day_of_week])
    assert_allclose(load_exported_predict(model)(X), model.predict(X), atol=1e-5)
    assert read_encoder(write_encoder(model.encoder_)) == model.encoder_


def test_utc_dates_are_converted_to_local_time_only_if_it_is_known():
    texts, utc_days = BERLIN_DAYS.astype(str), make_frame(BERLIN_DAYS[:60].tz_convert("UTC"))
    encoder = TableEncoder.learn(make_frame(texts[:60]))
    assert_array_equal(encoder.read(utc_days), encoder.read(make_frame(texts[:60])))
    with pytest.raises(ValueError, match="'kind' had other UTC offsets"):
        TableEncoder.learn(make_frame(texts)).read(utc_days)


@pytest.mark.parametrize("convert", [lambda days: days, lambda days: days.astype(str)])
def test_mixing_naive_and_aware_dates_is_rejected(convert):
    aware, naive = convert(BERLIN_DAYS), convert(BERLIN_DAYS.tz_localize(None))
    for training_dates, test_dates in (aware, naive), (naive, aware):
        with pytest.raises(ValueError, match=r"'kind' had (a|no) time zone in fit"):
            TableEncoder.learn(make_frame(training_dates)).read(make_frame(test_dates))
    with pytest.raises(ValueError, match=r"'kind' .* row 140 .*other dates have a time zone"):
        TableEncoder.learn(make_frame([*aware, *naive]))


def test_format_2_dates_keep_constant_utc_offset_and_naive_text_in_utc():
    column = {"name": "day", "kind": "date", "fill": 0.0, "flags_missing": False, "order": ""}
    encoder = read_format_2_encoder([column | {"cycles": ["weekday"], "utc_offset": 7200.0}])
    features = encoder.transform([["1970-01-04 22:00"], ["1970-01-04 22:00+01:00"]])
    assert features[:, [0, 1, 7]].tolist() == [[94 * 3600, 1, 0], [93 * 3600, 0, 1]]
    with pytest.raises(ValueError, match="'day' had a time zone"):
        encoder.read(make_frame(TWO_DAYS))


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("repeated_count", [0, 30, 130])
def test_model_stores_no_label_of_single_training_row(dtype, repeated_count, tmp_path):
    labels = [f"store{k}" for k in range(repeated_count)] * 2 + [f"secret{k}" for k in range(20)]
    X = make_frame([*labels, "secret0", "secret-unused"]).astype(dtype)[:-1].assign(size=1.0)
    X["address"] = ["12 Secret Street", *[None] * len(labels)]
    with pytest.warns(UserWarning, match="is (mostly )?ignored"):
        model = fit_small_model(X, np.arange(len(X)) < len(labels))
    save(model, tmp_path / "model.json")
    texts = (tmp_path / "model.json").read_text(), export.to_python(model), str(pickle.dumps(model))
    assert not any("secret" in text.lower() for text in texts)
    assert_array_equal(model.encode(X[-2:-1]), model.encode(X[-2:-1].assign(kind="unseen")))


LARGE_IDS = [2**61 + 1, 2**61 + 2]


@pytest.mark.parametrize(
    "X",
    [
        make_frame(LARGE_IDS),
        make_frame(pd.array([*LARGE_IDS, None], "Int64")),
        make_frame(pd.Categorical([*LARGE_IDS, None])),
        pl.DataFrame({"kind": [*LARGE_IDS, None]}),
        pa.table({"kind": [*LARGE_IDS, None]}),
    ],
)
def test_64_bit_integer_labels_are_not_rounded(X):
    model = fit_small_model(make_frame(pd.Categorical(LARGE_IDS * 4)))
    assert_array_equal(model.encode(X)[:2], np.eye(2))
    assert_allclose(load_exported_predict(model)(X), model.predict(X), atol=1e-5)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.coo_array((10**9, 10)), "sparse matrix X has 1,000,000,000 rows and 10 columns"),
        (np.broadcast_to(np.int8(1), (10**6, 251)), "X has 1,000,000 rows and 251 columns"),
        (sparse.csr_array((10, 2**20)), "1,048,576 columns; the limit is 100,000"),
    ],
)
def test_learn_rejects_oversized_table(X, message):
    with pytest.raises(ValueError, match=message):
        TableEncoder.learn(X)


def test_size_limit_applies_to_one_hot_expansion(monkeypatch):
    X = make_frame([f"store{k % 50}" for k in range(100)])
    encoder = TableEncoder.learn(X)
    monkeypatch.setattr("deap_nn.tables.frames.MAX_DENSE_SIZE", 4999)
    for method in TableEncoder.learn, encoder.read:
        with pytest.raises(ValueError, match=r"100 rows and 50 features .*50 from column 'kind'"):
            method(X)
