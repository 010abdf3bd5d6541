import pytest

from tests.families import FAMILIES, HEADER, PAGE, row

ROWS = PAGE.read_text().split("\n".join(HEADER) + "\n")[1].split("\n\n")[0].splitlines()


@pytest.mark.parametrize("number", range(len(FAMILIES)), ids=[" ".join(f[:2]) for f in FAMILIES])
def test_the_table_of_families_is_true(number):
    assert len(ROWS) == len(FAMILIES)
    assert row(*FAMILIES[number]) == ROWS[number]
