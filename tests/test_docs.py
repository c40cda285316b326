"""Every Python sample in the README and the manual runs, page by page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def extract_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if extract_samples(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_python_samples_of_page_run(page, tmp_path):
    script, source = tmp_path / "samples.py", "\n".join(extract_samples(page))
    if "import onnxruntime" in source:
        pytest.importorskip("onnxruntime")
    script.write_text(source, encoding="utf-8")
    environment = os.environ | {"MPLBACKEND": "agg"}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_ci_script_contains_readme_test_command():
    [command] = [
        line
        for line in (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
        if "bin/pytest" in line
    ]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
