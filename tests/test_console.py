import pytest

from elf.console import bytes_text


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (999, "999 B"), (1500, "1.5 kB"), (999_999, "1 MB"), (999_500_001, "1 GB")]
)
def test_a_size_is_shown_in_the_unit_that_it_has_after_rounding(size, text):
    assert bytes_text(size) == text
