import csv

import numpy as np
import openpyxl
import pytest

from lsqfront import ProblemError
from lsqfront.files.rows import TableFormat
from lsqfront.files.tables import read_table
from lsqfront.files.writing import write_table

VALUES = [[1, -1.5], [2, 1250.25], [3, 0.125]]
CLEAN = "t,flow rate\n1,-1.5\n2,1250.25\n3,0.125\n"


@pytest.fixture
def table(tmp_path):
    def read(text, **form):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, TableFormat(**form))

    return read


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "t  flow_rate\n 1  -1.5\n 2  1250.25\n 3  0.125\n",
    "spaces under a title": "May 1, 2024\n\nt flow_rate\n1 -1.5\n2 1250.25\n3 0.125\n",
    "decimal commas": "t;flow rate\n1;-1,5\n2;1.250,25\n3;0,125\n",
    "declared separator": "sep=|\n" + CLEAN.replace(",", "|"),
    "quoted thousands": 't,flow rate\n1,−1.5\n2,"1,250.25"\n3,1.25e-1\n',
    "title": "Measurements of 2024\n\n" + CLEAN,
    "settings": "Author,Ann\nRate,100\n\n" + CLEAN,
    "empty rows": "\nt,flow rate\n\n1,-1.5\n,\n2,1250.25\n   \n3,0.125\n\n\n",
    "other case and units": CLEAN.replace("t,flow rate", " T ,Flow_Rate (l/s)"),
    "date column": "day,t,flow rate\n1.2.2024,1,-1.5\n2.2.2024,2,1250.25\n3.2.2024,3,0.125\n",
    "index column": ",t,flow rate\n0,1,-1.5\n1,2,1250.25\n2,3,0.125\n",
    "savetxt": "# t,flow rate\n1,-1.5\n# pump on\n2,1250.25\n3,0.125\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "footnote": CLEAN + "\nSource: the pump's log,\n",
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_as_people_save_it(table, text):
    found = table(text)
    assert found.matrix(found.picked("t,flow rate")).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (CLEAN + "Total,1248.875\n", "Line 5 is a total"),
        (CLEAN.replace("e\n", "e\ns,l/s\n"), "1 to 2"),
    ],
)
def test_totals_and_units_are_left_out_with_a_warning(table, text, warning):
    with pytest.warns(UserWarning, match=warning):
        found = table(text)
    assert found.matrix(found.picked("t,flow rate")).tolist() == VALUES


def test_without_a_header_no_row_is_lost(table):
    found = table("Pump 7\n1,-1.5\n2,1250.25\n3,0.125\n")
    assert found.matrix(found.numeric_columns()).tolist() == VALUES
    assert found.column("2") is found.column("column2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t;y\n1;1.250\n2;2.500\n", r"line 2, 'y': '1.250'.*--decimal"),
        ('t,y\n1,"1,250"\n2,900\n', r"line 2, 'y': '1,250'.*--decimal"),
        ("t;y\n1;1,5\n2;2.5\n", r"line 3, 'y': '2.5'"),
        ("y\n1,5\n2,5\n", "line 2 has 2 cells but the header has 1"),
        ("t,y\n1,5\n2,1,250.5\n", "line 3 has 3 cells"),
        ("y\n1\n\n2\n", "line 3 is empty"),
        ("t,y\n1,5\n2,\n", "line 3, 'y': '' is a gap"),
        ("t,y\n1,5\n2,#DIV/0!\n", "line 3, 'y': '#DIV/0!'"),
        ("day,y\n2024-01-01,oops\n2024-01-02,1\n", "line 2, 'y': 'oops'"),
        ("t,y\n1,5\nt,y\n2,6\n", "line 3, 'y': 'y'"),
        ("t,y\n1,$5\n2,$6\n", r"line 2, 'y': '\$5'"),
        ("time step y\n1 2\n3 4\n", "no column 'y'"),
        ("y,y\n1,2\n", "names columns 1 and 2"),
        ("t,z\n1,2\n", "no column 'y'; it has 't', 'z'"),
        ('t,y\n1,"2\n3,4\n', "broken quoting"),
        ("", "is empty"),
        ("t,y\n", "no column holds"),
        ("Größe,y\n1,2\n".encode("cp1252"), "--encoding"),
    ],
)
def test_doubt_gets_a_message(table, text, message):
    with pytest.raises(ProblemError, match=message):
        found = table(text)
        found.numbers(found.column("y"))


@pytest.mark.parametrize(
    ("text", "form", "expected"),
    [
        ("t;y\n1;1.250\n", {"decimal": ","}, [1250]),
        ("t;y\n1;1.250\n", {"decimal": "."}, [1.25]),
        ("t;y\n0,5;1.250\n", {}, [1250]),
        ("y\n1,5\n2,5\n", {"separator": ";"}, [1.5, 2.5]),
        ("2023,y\n1,2\n", {"header_line": 1}, [2]),
        ("Größe,y\n1,2\n".encode("utf-16"), {"encoding": "utf-16"}, [2]),
    ],
)
def test_an_option_or_another_column_settles_the_doubt(table, text, form, expected):
    found = table(text, **form)
    assert found.numbers(found.column("y")).tolist() == expected


@pytest.mark.parametrize(
    "dates",
    [
        ("2024-02-28", "2024-03-01"),
        ("2024-02-28T01:00+01:00", "2024-03-01T00:00Z"),
        ("28.02.2024", "01.03.2024"),
        ("28/02/2024", "01/03/2024"),
        ("2/28/2024", "3/1/2024"),
        ("28 Feb 2024", "1 Mar 2024"),
    ],
)
def test_dates_become_days(table, dates):
    found = table("day,y\n{},1\n{},2\n".format(*dates))
    assert found.times(found.column("day")).tolist() == [0, 2]


def test_dates_that_read_both_ways_are_refused(table):
    found = table("day,y\n01/02/2024,1\n01/03/2024,2\n")
    with pytest.raises(ProblemError, match="day or the month first"):
        found.times(found.column("day"))


def test_a_workbook_needs_its_sheet_named_only_if_several_hold_numbers(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    book.active.append(["Notes"])
    first = book.create_sheet("First")
    for row in [[], [None, "t", "y"], *([None, *values] for values in VALUES)]:
        first.append(row)
    book.save(path)
    found = read_table(path)
    assert found.matrix(found.picked("t,y")).tolist() == VALUES

    book.create_sheet("Second").append([7])
    book.save(path)
    with pytest.raises(ProblemError, match=r"--sheet.*'First', 'Second'"):
        read_table(path)
    found = read_table(path, TableFormat(sheet="second"))
    assert found.numbers(found.column("1")).tolist() == [7]


def test_written_names_stay_text_and_numbers_keep_every_digit(tmp_path):
    names, columns = ["=1+1", "value"], [["@SUM(A1)", "b"], np.array([-1 / 3, np.nan])]
    write_table(tmp_path / "out.csv", names, columns)
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["'=1+1", "value"], ["'@SUM(A1)", repr(-1 / 3)], ["b", ""]]
    write_table(tmp_path / "out.xlsx", names, columns)
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A1"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
