import csv
import re
from datetime import UTC, datetime
from zipfile import ZipFile

import numpy as np
import openpyxl
import polars as pl
import pytest

from lsqfront import ProblemError
from lsqfront.files.gaps import Missing
from lsqfront.files.tables import TableFormat, read_table
from lsqfront.files.writing import write_table

VALUES = [[1, -1.5], [2, 1250.25], [3, 0.125]]
CLEAN = "t,flow rate\n1,-1.5\n2,1250.25\n3,0.125\n"
SPACED = "1 -1.5\n2 1250.25\n3 0.125\n"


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
    "a lead-in": "Observations: 3\n\nData:  t  flow_rate\n\n 1 -1.5\n 2 1250.25\n 3 0.125\n",
    "a lead-in in a comment": "# From the pump.\n# Columns: t, flow rate\n" + CLEAN[12:],
    "names under prose": "# Log of the pump\n#\n#  t  flow_rate\n# ---\n" + SPACED,
    "percent signs for comments": "% A log, 2024\n% t flow_rate\n" + SPACED + "% end\n",
    "a long preamble": '# 1 2 3 is a remark, "unclosed\n' * 3000 + CLEAN,
    "field formats": "# USGS\nt\tflow rate\n5s\t14n\n" + SPACED.replace(" ", "\t"),
    "settings in comments": "#Exposure 10\n#t flow_rate\n" + SPACED.replace("\n3", "\n#9 7\n3"),
    "labels like comments": "id,t,flow rate\n#a,1,-1.5\n#b,2,1250.25\n#c,3,0.125\n",
    "prose of as many words": "Deutsche Bundesbank\nand so on\nt flow_rate\n" + SPACED,
    "a name that starts with a digit": CLEAN.replace("t,", "2theta,t,").replace("\n", "\n0,")[:-2],
    "spaces on a line": "day,t,flow rate\na,1,-1.5\n  \nb,2,1250.25\nc,3,0.125\n",
    "a rule": "t  flow_rate\n--- -------\n" + SPACED,
    "markdown": "| t | flow rate |\n|---|:---:|\n| 1 | -1.5 |\n| 2 | 1250.25 |\n| 3 | 0.125 |\n",
    "money": 't,flow rate\n1,($1.5)\n2,"$1,250.25"\n3,$ 0.125\n',
    "a minus behind": CLEAN.replace("-1.5", "1.5-"),
    "dashes for units": CLEAN.replace("e\n", "e\n,-\n"),
    "euros": "t;flow rate\n1;-1,5 €\n2;1.250,25 €\n3;0,125 €\n",
    "units": "t,flow rate\n1 s,-1.5 l/s\n2 s,1250.25 l/s\n3 s,0.125 l/s\n",
    "Fortran": "t flow_rate\n1 -1.5D+00\n2 1.25025D+03\n3 1.25d-01\n",
    "prose below spaces": "t flow_rate\n" + SPACED + "\nRevised in 2024\nAsk the owner for more\n",
    "a name like a compressed file": CLEAN.replace("t,", "x^2,t,").replace("\n", "\n0,")[:-2],
    "old line ends": CLEAN.replace("\n", "\r"),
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
        (CLEAN.replace("\n3", "\nSubtotal,9\n3"), "Line 4 is a total"),
        (CLEAN + "\nRevised,2024\n", "Line 6 is a note"),
        (CLEAN.replace("e\n", "e\n1/cm,%\n"), "1 to 2"),
        (CLEAN + "Sum,9\nMean,3\n", "Line [56] is a total"),
        ("#t flow_rate\n#s l/s\n" + SPACED, "1 to 2"),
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
        ("y\n\n1\n2\n", "line 2 is empty"),
        ('y\n""\n1\n2\n', "line 2, 'y': '' is a gap"),
        ("t,y\n1,5\n2,\n", "line 3, 'y': '' is a gap"),
        ("t,y\n1,5\n2,#DIV/0!\n", "line 3, 'y': '#DIV/0!'"),
        ("day,y\n2024-01-01,oops\n2024-01-02,1\n", "line 2, 'y': 'oops'"),
        ("t,y\n1,5\nt,y\n2,6\n", "line 3, 'y': 'y'"),
        ("t,y\n1,$5\n2,€6\n", "line 3, 'y': '€6'"),
        ("t,y\n1,5 kg\n2,600 g\n", "line 2, 'y': '5 kg'"),
        ("t,y\n1,5\n2,<0.1\n", "line 3, 'y': '<0.1'.*--missing"),
        ("t,450,500\n1,2,3\n2,3,4\n", "--header-line 1"),
        ("t y\n1 2\n3 4\n5 6\n7 8 Provisional\n", "line 5 has 3 cells"),
        ("t y\n0 0.1 start\n1 2\n3 4\n", "line 2 has 3 cells"),
        ("state y\nNew York 1\nOhio 2\nUtah 3\n", "line 2 has 3 cells"),
        ("state y\nOhio 2\nUtah 3\nNew York 1\n", "line 4 has 3 cells"),
        ("t,y\n-,-\n1,2\n3,4\n", "line 2, 'y': '-' is a gap"),
        ("t,y\n1,2\n3,4\n-,-\n", "line 4, 'y': '-' is a gap"),
        ("t y z\n1 2\n3 4 5\n6 7 8\n", "line 2 has 2 cells"),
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
    "text",
    [
        "# Readings from a pump\n# Monthly mean\n" + SPACED,
        "# Pump readings\n" + SPACED,
        "# A log\n# Hilo Observatory\n#\n" + SPACED,
        "# A log\n# see below\n" + SPACED,
        "# t y\n# was the old layout\n" + SPACED,
        "# Kept by the owner, who is away\n" + CLEAN[12:],
        "# A log\n# Mauna Loa, Hawaii\n" + CLEAN[12:],
        "# Source: the pump, 2024\n" + CLEAN[12:],
    ],
)
def test_prose_names_no_columns(table, text):
    found = table(text)
    assert [column.name for column in found.columns] == ["column 1", "column 2"]
    assert found.matrix(found.columns).tolist() == VALUES


@pytest.mark.parametrize("header", ["country,2019,2020", ",0,1"])
def test_years_and_a_frame_s_own_numbers_are_names(table, header):
    found = table(f"{header}\nChad,1.5,2\nPeru,3,4\n")
    assert found.numbers(found.column(header.split(",")[1])).tolist() == [1.5, 3]


@pytest.mark.parametrize("mark", [".", "..", "-", "—", "***", "?", ":", "ND", "MM", "n.a.", "\\N"])
@pytest.mark.parametrize("row", [0, 1, 2])
def test_usual_marks_are_gaps(table, mark, row):
    cells = [mark if k == row else k for k in range(3)]
    found = table("day,y\n2024-01-01,{}\n2024-01-02,{}\n2024-01-03,{}\n".format(*cells))
    expected = [np.nan if k == row else k for k in range(3)]
    np.testing.assert_array_equal(found.numbers(found.column("y"), gaps=True), expected)


def series(values):
    return "t,y\n" + "".join(f"{t},{y}\n" for t, y in enumerate(values))


@pytest.mark.parametrize(
    "code",
    [
        "-999.99",
        "-9999",
        "-99",
        "-99.9",
        "9999",
        "999.0",
        "-32768",
        "1e30",
        "9.96921E+36",
        "-7999",
        "-9900",
        "65535",
        "9.91e37",
    ],
)
def test_a_usual_code_far_from_the_rest_must_be_named(table, code):
    text = series([370, 372, code, *range(376, 390, 2)])
    with pytest.raises(ProblemError, match=r"line 4, 'y'.*--missing \S+ if.*--missing none"):
        (found := table(text)).numbers(found.column("y"), gaps=True)
    for mark, value in [(code, np.nan), (f"Y={code}", np.nan), ("none", float(code))]:
        found = table(text, missing=Missing((mark,)))
        np.testing.assert_equal(found.numbers(found.column("y"), gaps=True)[2], value)


@pytest.mark.parametrize(
    "values",
    [[1, 10, 99], range(0, 1000, 111), [-999, -700, 0, 900], [1, 1e4, 1e8]],
)
def test_nines_among_their_like_are_readings(table, values):
    found = table(series(values))
    assert found.numbers(found.column("y")).tolist() == list(values)


def test_marks_may_be_words_and_belong_to_one_column(table):
    found = table(series([1, "Ice", 0]), missing=Missing(("Ice", "y=0")))
    expected = [[0, 1], [1, np.nan], [2, np.nan]]
    np.testing.assert_array_equal(found.matrix(found.columns, gaps=True), expected)


def test_percentages_are_hundredths(table):
    with pytest.warns(UserWarning, match="hundredths"):
        assert (found := table(series(["7%", "12.5%"]))).matrix(found.columns)[1, 1] == 0.125


@pytest.mark.parametrize("stored", ["<v/>", "<v>0</v>"])
@pytest.mark.parametrize("computed", [None, 4])
def test_a_formula_that_was_never_computed_is_refused(tmp_path, stored, computed):
    with pytest.raises(ProblemError, match="cell C2 holds a formula"):
        read_table(
            workbook_with_formulas(tmp_path, lambda x: "<v>16</v>" if x == computed else stored)
        )


def test_a_code_is_found_among_single_precision_numbers(tmp_path):
    pl.DataFrame({"y": np.float32([1.5, -999.9])}).write_parquet(tmp_path / "table.parquet")
    found = read_table(tmp_path / "table.parquet", TableFormat(missing=Missing(("-999.9",))))
    np.testing.assert_array_equal(found.matrix(found.columns, gaps=True), [[1.5], [np.nan]])


def test_computed_formulas_are_read(tmp_path):
    found = read_table(workbook_with_formulas(tmp_path, lambda x: f"<v>{x * x}</v>"))
    assert found.numbers(found.column("square")).tolist() == [4, 9, 16]


def workbook_with_formulas(folder, stored):
    book = openpyxl.Workbook()
    for row in [["y", "x", "square"], *([1, x, f"=B{x}^2"] for x in (2, 3, 4))]:
        book.active.append(row)
    book.save(folder / "draft.xlsx")
    with ZipFile(folder / "draft.xlsx") as draft, ZipFile(folder / "book.xlsx", "w") as final:
        for name in draft.namelist():
            pattern, text = r"(B(\d)\^2</f>)<v ?/?>(</v>)?", draft.read(name).decode()
            final.writestr(name, re.sub(pattern, lambda f: f[1] + stored(int(f[2])), text))
    return folder / "book.xlsx"


def test_a_workbook_s_numbers_keep_their_point_beside_text_with_commas(tmp_path):
    book = openpyxl.Workbook()
    for row in [["typed", "y"], ["1,5", 1.125], ["2,5", 2.375]]:
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    found = read_table(tmp_path / "book.xlsx")
    assert found.matrix(found.columns).tolist() == [[1.5, 1.125], [2.5, 2.375]]


def test_parquet_keeps_its_types(tmp_path):
    days = [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2, 4)]
    columns = {"day": days, "y": [0.1 + 0.2, None, 1e-300], "on": [True, False, True]}
    others = {"note": ["a", None, "b"], "list": [[1], [], []], "__index_level_0__": [0, 1, 5]}
    pl.DataFrame(columns | others).write_parquet(tmp_path / "table.parquet")
    found = read_table(tmp_path / "table.parquet")
    expected = [[0.1 + 0.2, 1], [np.nan, 0], [1e-300, 1]]
    np.testing.assert_array_equal(found.matrix(found.numeric_columns(), gaps=True), expected)
    assert found.axis(found.column("day")).values.tolist() == [0, 1, 3]


@pytest.mark.parametrize("folder", ["nist_linear", "nist_nonlinear"])
def test_nist_s_files_are_read_under_their_long_preambles(data, folder):
    for path in (data / folder).glob("*.dat"):
        found = read_table(path)
        assert found.columns[0].name == "y", path
        np.testing.assert_array_equal(found.matrix(found.columns), np.loadtxt(path, skiprows=60))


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


@pytest.mark.parametrize("text", ["a,b\n-inf,1\n2.5,Inf\n", "a;b\n−Infinity;1\n2,5;+INF\n"])
def test_the_side_of_a_limit_may_be_infinite(table, text):
    read = table(text)
    assert read.matrix(read.columns, infinite=True).tolist() == [[-np.inf, 1], [2.5, np.inf]]
    with pytest.raises(ProblemError, match="not a finite number"):
        read.matrix(read.columns)
