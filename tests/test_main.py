import re

import pytest

from deap_nn.__main__ import main


def test_demonstration_finds_ratio_and_has_lower_error_than_baselines(capsys):
    main([])
    output = capsys.readouterr().out
    [inputs] = re.findall("Evolved inputs: (.*)", output)
    assert {"s1", "/", "s3"} <= set(re.findall(r"\w+|/", inputs))
    our_error, *baseline_errors = (float(line.split()[-1]) for line in output.splitlines()[-3:])
    assert our_error < min(baseline_errors)


@pytest.mark.parametrize(
    ("option", "status", "expected_text"),
    [("--help", 0, "A demonstration"), ("--version", 0, "deap_nn 0."), ("--fast", 2, "--fast")],
)
def test_options_exit_without_fitting(option, status, expected_text, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([option])
    output = "".join(capsys.readouterr())
    assert exit_info.value.code == status
    assert expected_text in output
    assert "Evolved inputs" not in output
