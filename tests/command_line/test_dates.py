"""Dates and times, as positions in their typical step."""

from datetime import date, timedelta

import numpy as np
import pytest

from lsqfront import ProblemError


@pytest.fixture
def axis(table):
    def read(texts, **form):
        found = table("when;y\n" + "".join(f"{text};1\n" for text in texts), **form)
        return found.axis(found.column("when"))

    return read


# Each is a first moment, one step on, and three steps on.
SPELLINGS = {
    "day": [
        "2024-02-28|2024-02-29|2024-03-02",
        "20230130|20230131|20230202",
        "2023/1/30|2023/1/31|2023/2/2",
        "01.02.2024|02.02.2024|04.02.2024",
        "01.02.24|02.02.24|04.02.24",
        "28/02/2024|29/02/2024|02/03/2024",
        "1/13/23|1/14/23|1/16/23",
        "12/31/69|1/1/70|1/3/70",
        "28 Feb 2024|29 Feb 2024|2 Mar 2024",
        "30-SEP-23|01-OCT-23|03-OCT-23",
        "Saturday, September 30, 2023|Sunday, October 1st, 2023|Tue Oct 3 2023",
        "30SEP2023|01OCT2023|03OCT2023",
        "2023-365|2024-001|2024-003",
        "2020-W53-7|2021-W01-1|2021-W01-3",
        "1600-02-28|1600-02-29|1600-03-02",
        "2024-02-28T01:00+01:00|2024-02-29T00:00Z|2024-03-02 00:00:00 UTC",
    ],
    "week": ["2020-W53|2021-W01|2021-W03", "2024-01-05|2024-01-12|2024-01-26"],
    "month": [
        "2023-12|2024-01|2024-03",
        "174912|175001|175003",
        "202312|202401|202403",
        "2023M12|2024M01|2024M03",
        "12/2023|1/2024|3/2024",
        "Dec 2023|January 2024|Mar. 2024",
        "Dec-99|Jan-00|Mar-00",
        "2023 DEC|2024 JAN|2024 MAR",
        "2023-12-31|2024-01-31|2024-03-31",
        "2024-01-31|2024-02-29|2024-04-30",
        "2024-01-16|2024-02-15|2024-04-16",
    ],
    "quarter": [
        "2023Q4|2024Q1|2024Q3",
        "2023-Q4|2024 Q1|2024q3",
        "Q4 2023|Q1-2024|3Q2024",
        "2023-10-01|2024-01-01|2024-07-01",
    ],
    "year": ["2023-07-01|2024-07-01|2026-07-01"],
    "hour": [
        "1/13/2023 11:00 AM|1/13/2023 12:00 PM|1/13/2023 2:00:00 pm",
        "2023-01-13 23:00|2023-01-14|2023-01-14_02:00:00",
        "2023011323|2023011400|2023011402",
        "20230113T230000Z|20230114T000000Z|20230114T020000Z",
        "2023 1 13 23|2023 1 14 0|2023 1 14 2",
        "2023 01 13 23 00|2023 01 14 00 00|2023 01 14 02 00",
        "01/13/1997 23:00|01/13/1997 24:00|01/14/1997 02:00",
        "23:00:00|24:00:00|26:00:00",
        "10:00:00|11:00:00|13:00:00",
        "9:00|10:00|12:00 PM",
    ],
    "15 minutes": ["202301132345|202301140000|202301140030"],
    "0.75 seconds": ["2024-02-28 23:59:59,500|2024-02-29 00:00:00,250|2024-02-29 00:00:01.75"],
    "1e-08 seconds": ["10:00:00.999999995|10:00:01.000000005|10:00:01.000000025"],
}


@pytest.mark.parametrize(("unit", "texts"), [(u, t) for u, all in SPELLINGS.items() for t in all])
@pytest.mark.parametrize("way", [1, -1])
def test_dates_count_in_their_typical_step(axis, unit, texts, way):
    found = axis(texts.split("|")[::way])
    assert (found.values[::way].tolist(), found.unit) == ([0, 1, 3], unit)
    assert found.origin == texts.split("|")[0]


def test_a_long_series_shows_whether_the_month_is_first(axis):
    months = [f"{month}/1/{year % 100:02}" for year in range(1947, 2024) for month in range(1, 13)]
    found = axis(months)
    assert found.values.tolist() == list(range(len(months)))
    assert found.moments[1] == np.datetime64("1947-02-01")
    days = [date(2023, 1, 2) + timedelta(day) for day in range(60) if day % 7 < 5]
    assert axis(f"{day:%d/%m/%y}" for day in days).moments.astype("M8[D]").tolist() == days


def test_times_of_day_run_on_past_midnight(axis):
    with pytest.warns(UserWarning, match="midnight"):
        assert axis(["23:59:58", "23:59:59", "00:00:01"]).values.tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "01/03/2024"], "day or the month first.*--date-format"),
        (["1/13/55", "1/13/10", "1/13/90", "1/13/30"], "century"),
        (["2020-W53-7", "2021-W53-1"], "line 3"),
        (["1500-02-28", "1500-02-29"], "line 3"),
        (["2024-01-01", "2024-01-02 25:00"], "line 3"),
        (["Jan-30", "Jan-31", "Feb-01"], "a day or a year"),
        (["24.01.01", "24.01.02", "24.01.03"], "a day or a year"),
        (["240130", "240131", "240201"], "may be a date"),
        (["2023364", "2023365", "2024001"], "may be a date"),
        (["2024-01-01", "today"], "line 3"),
        (["2024-01-01", ""], "line 3.*gap"),
        (["20230130", "20230131", "20230231"], "line 4"),
    ],
)
def test_doubtful_dates_are_refused(axis, texts, message):
    with pytest.raises(ProblemError, match=message):
        axis(texts)


@pytest.mark.parametrize("form", ["{} {}", "{}:{}", "{}0{}"])
def test_periods_from_one_to_four_are_quarters(axis, form):
    with pytest.warns(UserWarning, match="quarters"):
        found = axis(form.format(2000 + k // 4, 1 + k % 4) for k in range(9))
    assert (found.values.tolist(), found.unit) == (list(range(9)), "quarter")


def test_a_format_settles_the_doubt(axis):
    times = ["2024-01-31 10:00:00.25", "2024-01-31 10:00:00.5"]
    assert axis(times, date_format="%Y-%m-%d %H:%M:%S.%f").unit == "0.25 seconds"
    with pytest.raises(ProblemError, match="--date-format"):
        axis(["1:00", "2:00"], date_format="%I:%M")
    assert axis(["01/02/2024", "01/03/2024"], date_format="%d/%m/%Y").unit == "month"
    assert axis(["202301", "202302"], date_format="none").values.tolist() == [202301, 202302]


@pytest.mark.parametrize(
    "numbers", [[1990, 1991], [1700000000, 1700000060], [200010, 200020], [120100, 200000]]
)
def test_other_numbers_are_no_dates(axis, numbers):
    assert axis(numbers).values.tolist() == numbers
