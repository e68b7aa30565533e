"""`distnn inspect`."""

from pathlib import Path


def test_inspect(distnn, model):
    described = distnn("inspect", model)
    assert "Classifies 'income' into 'high', 'low'." in described and "epoch 20" in described
    Path("a.csv").write_text("pay,day,size\n1.5,2024-01-02,1\n,2024-01-03,big\n")
    assert distnn("inspect", "a.csv").splitlines()[:3] == [
        "2 rows of csv, with 3 columns:",
        "  pay   double, such as '1.5'; 1 missing",
        "  day   date, such as '2024-01-02'",
    ]


def test_inspect_names_an_impossible_date_and_shows_the_other_columns(distnn):
    Path("a.csv").write_text("due,paid,pay\n2024-02-28,30.04.2024,1\n2024-02-30,31.04.2024,2\n")
    _, due, paid, pay = distnn("inspect", "a.csv").splitlines()
    assert "'2024-02-30' is not a date" in due and "'31.04.2024' is not a date" in paid
    assert pay == "  pay   bigint, such as '1'"
