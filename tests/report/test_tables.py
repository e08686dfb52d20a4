import pytest

from jaxrl_offline.report.tables import table


@pytest.mark.parametrize("variables", [{}, {"COLUMNS": "10", "LINES": "1", "FORCE_COLOR": "1", "TERM": "dumb"}])
def test_a_table_keeps_its_numbers_whole_and_users_text_as_it_is(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rows = [["[bold]a[/b] :smile:", -123456789.0, None], ["表", 0.000012345, "x " * 150 + "y"]]
    assert table(["[red]", "value", ""], rows).splitlines() == [
        "              [red]         value",
        "[bold]a[/b] :smile:  -123,456,789  " + "-".rjust(301),
        "                 表     1.234e-05  " + "x " * 150 + "y",
    ]
