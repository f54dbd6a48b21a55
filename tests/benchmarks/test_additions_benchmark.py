import pytest

from tests.benchmarks import additions


@pytest.mark.slow
def test_the_additions_benchmark_prints_two_rows_for_each_feature(capsys):
    additions.print_table([], scale=0.01)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[0][2:] for row in rows] == [name for name in additions.CASES for _ in range(2)]
