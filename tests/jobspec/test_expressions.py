import json

import pytest

from corelet.jobspec import load_job
from tests.jobspec.cases import CASES, config_of, write_job


@pytest.mark.parametrize("expression", CASES)
def test_an_expression_has_its_value(expression, tmp_path):
    value = config_of(load_job(write_job(tmp_path, [expression])).wire)["v0"]
    assert json.dumps(value) == json.dumps(CASES[expression])  # As text, because 1 == True.
