"""An input of the wrong form gets an error that says what it was."""

import numpy as np
import pytest

from converters.common.errors import InputError
from converters.ops.guards import check_rank


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ones(3), r"got one of shape \(3,\)\. Pass it in the same form"),
        ([[1, 2]], r"got a list\. Pass it in the same form"),
        ({"input_ids": np.ones((2, 3))}, r"got a dict\. .*`model\(\*\*inputs\)`"),
    ],
)
def test_an_input_of_another_form_is_described(given, message):
    with pytest.raises(InputError, match=message):
        check_rank("input_ids", given, 2)
