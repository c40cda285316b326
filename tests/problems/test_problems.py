import functools
import http.server
import threading

import numpy as np
import pytest

from deap_nn import problems

TABLE = np.arange(103 * 11).reshape(103, 11)
HEADER = (
    "No,Cement,Slag,Fly ash,Water,SP,Coarse Aggr.,Fine Aggr.,SLUMP(cm),FLOW(cm),"
    "Compressive Strength (28-day)(Mpa)"
)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a local server that has a file in UCI's format, and an error page."""
    document_root = tmp_path / "served"
    document_root.mkdir()
    np.savetxt(document_root / "slump_test.data", TABLE, "%d", ",", header=HEADER, comments="")
    (document_root / "error.html").write_text("<p>\nmoved</p>")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path / "home"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=document_root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


def test_slump_is_downloaded_once_and_cached(server_url):
    X, y = problems.concrete_slump(url=server_url + "slump_test.data")
    np.testing.assert_array_equal(X, TABLE[:, 1:8])
    np.testing.assert_array_equal(y, TABLE[:, 10])
    np.testing.assert_array_equal(
        problems.concrete_slump(target="all", url=server_url + "gone")[1], TABLE[:, 8:]
    )


@pytest.mark.parametrize(("name", "error"), [("gone", OSError), ("error.html", ValueError)])
def test_failed_download_leaves_no_file(server_url, tmp_path, name, error):
    with pytest.raises(error, match=r"slump_test\.data"):
        problems.concrete_slump(tmp_path, url=server_url + name)
    assert [path.name for path in tmp_path.iterdir()] == ["served"]


def test_slump_parses_real_uci_file(raw_data):
    X, y = problems.concrete_slump(raw_data / "slump_test.data")
    assert X.shape == (103, 7)
    assert (X[0, 0], y[0]) == (273, 34.99)


@pytest.mark.parametrize("order", [range(10, -1, -1), range(1, 11), [0, *range(11)]])
def test_slump_columns_are_matched_by_header(order, tmp_path):
    header = ",".join(f'"{name.upper()}"' for name in np.take(HEADER.split(","), order))
    file = tmp_path / "slump.csv"
    np.savetxt(file, TABLE[:, order], "%d", ",", "\r\n", header, ",,", "", "utf-8-sig")
    X, y = problems.concrete_slump(file, target="all")
    np.testing.assert_array_equal(np.c_[X, y], TABLE[:, 1:])
    file.write_bytes(file.read_bytes().replace(b"WATER", b"SAND"))
    with pytest.raises(ValueError, match="0 columns called 'water'"):
        problems.concrete_slump(file)


def test_slump_rejects_nonexistent_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="path must"):
        problems.concrete_slump(tmp_path / "typo.data")


@pytest.mark.parametrize(
    ("number", "shape", "limits", "function"),
    [
        (1, (150, 1), (-4, 3), lambda x: np.sin(x[0])),
        (2, (150, 2), (-4, 3), lambda x: (x**2 * np.sin(x)).sum(axis=0)),
        (3, (200, 3), (1, 20), lambda x: x[0] * x[1] / x[2] ** 2),
        (4, (200, 2), (-2, 3), lambda x: 100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2),
    ],
)
def test_surface_matches_its_formula(number, shape, limits, function):
    X, y = problems.surface(number, random_state=0)
    assert X.shape == shape
    np.testing.assert_allclose([X.min(), X.max()], limits, atol=0.2)
    np.testing.assert_allclose(y, function(X.T))


def test_percent_error_uses_given_range():
    assert problems.percent_error([1, 2], [2, 5], y_range=50) == 4
    with pytest.raises(ValueError, match="shape"):
        problems.percent_error([1, 2], [[1], [2]])
