import pytest

from tests.ops.operators_page import COMMAND, PAGE, page, row
from tests.ops.table import TABLE


def test_the_page_is_up_to_date():
    is_current = PAGE.read_text() == page()
    assert is_current, f"docs/operators.md is stale. Regenerate it with: {COMMAND}"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("exp", "yes | own kernel"),
        ("cat", "yes | own kernel"),
        ("tril", "yes | composite"),
        ("permute", "yes | no kernel"),
        ("quant.requantize", "no | own kernel"),  # a fusion group
        ("utils.add_update_", "no | own kernel"),  # its entry also clones
    ],
)
def test_a_row_says_what_the_op_does(name, ending):
    assert row(name, [entry for entry in TABLE if entry.name == name]).endswith(f"{ending} |")
