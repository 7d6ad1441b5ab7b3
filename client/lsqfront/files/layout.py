"""Finds the header and the data among a file's titles, notes, blank rows and totals."""

import re
import warnings
from itertools import filterfalse, groupby, takewhile
from pathlib import Path

import polars as pl

from lsqfront.errors import ProblemError
from lsqfront.files.cells import is_gap, is_label, is_number
from lsqfront.files.rows import SPACES, Lines, Row, sample

_TOTAL = r"(?i)(grand |sub-?)?(totals?|sum|mean|average):?"
_RULE = r"\s*([-=_:+ ]+|\d+[sdn])?\s*"  # Or the field formats of an RDB file.
_LEAD_IN = r"^\s*(#+|[%!]+(?= |$)|//)?\s*(?i:(data|columns?|fields|variables):)?\s*"
_PROSE = r"\w(: |[.:!]$)|\b(the|by|from|is|are|was|this|see|with|for|and|of|to|on)\b"
_USUAL_NAME = r"\b(\w{1,2}|(?i:year|month|day|date|time|value))\b|[\d_(\[]"


class _Pattern:
    """What a row of data looks like, going by the largest run of like rows."""

    def __init__(self, rows: list[Row], is_spaced: bool) -> None:
        runs = (list(run) for _, run in groupby(rows, lambda row: list(map(is_label, row.cells))))
        columns = list(zip(*(row.cells for row in max(runs, key=_weight)), strict=True))
        self.width, self.is_spaced = len(columns), is_spaced
        self.numeric = [k for k, c in enumerate(columns) if any(map(is_number, c))]
        unlabelled = [k for k, cells in enumerate(columns) if not is_label(cells[0])]
        self.wordless = [k for k in unlabelled if not all(map(is_gap, columns[k]))]
        if not self.numeric:
            raise ProblemError("no column holds numbers. If one should, name the --separator.")

    def kind(self, row: Row) -> str:
        """D: data. L: data after a label. d, l: the same with gaps or spoilt cells. m: words
        mixed with numbers. S: a total. H: names. T: other text. A dash: a rule. A space: blank.
        """
        cells, count = row.cells + [""] * self.width, len(row.cells)
        if not "".join(cells).strip():
            return " "
        is_gaps = set(row.cells) <= {"-", "--"} or (self.width == 1 and "----" not in row.raw)
        if all(re.fullmatch(_RULE, cell) for cell in cells) and not is_gaps:
            return "-"
        numbers = any(is_number(cells[k]) for k in self.numeric)
        words = any(is_label(cells[k]) for k in self.wordless)
        fits = count == self.width if self.is_spaced else count >= min(self.width, 2)
        if numbers and any(re.fullmatch(_TOTAL, cell.strip()) for cell in cells[:2]):
            return "S"
        if _counts_up(row.cells):
            return "H"
        if not any(map(is_label, cells)) or (fits and not _leads_with_label(row)):
            return "D" if fits and numbers and not words else "d"
        if fits and (numbers or not words):
            return "m" if words else "L" if numbers else "l"
        if not fits and sum(map(is_number, cells)) >= len(self.numeric):
            return "m" if _leads_with_label(row) else "d"
        named = [bool(cells[k].strip()) for k in self.wordless]
        is_prose = not fits or (self.is_spaced and re.search(_PROSE, row.raw))
        return "T" if is_prose or not (sum(named) > 1 or all(named[1:])) else "H"

    def is_header(self, comment: Row, is_alone: bool) -> bool:
        """Whether a comment names the columns, and is not prose with as many words or commas."""
        text = comment.raw
        if len(comment.cells) != self.width or self.kind(comment) != "H":
            return False
        if " " not in text or not re.fullmatch(r"[^\s,;|]+(,? [^\s,;|]+)+", text):
            return True
        is_likely = (is_alone and text != text.capitalize()) or re.search(_USUAL_NAME, text)
        return bool(is_likely) and not re.search(_PROSE, text)


def regular_cells(path: Path) -> pl.DataFrame | None:
    """The typed columns of a CSV file with nothing to decide, in a third of the time."""
    try:
        frame = pl.read_csv(path.resolve(), glob=False, null_values="NA")
    except (pl.exceptions.PolarsError, OSError):
        return None
    texts = frame.select(~pl.selectors.numeric()).cast(pl.String)
    aside = rf'(?i)^\s*([#%!/]|$|{_TOTAL}\s*$|(sub-?)?total|true$|false$)|["\n]|\d,\d'
    unusual = r"^\W|[;|\t:\ufffd]|_duplicated_"
    is_regular = (
        texts.width < frame.width > 1
        and all(is_label(name) and not re.search(unusual, name) for name in frame.columns)
        and not (frame[:, 0].has_nulls() or None in frame.row(0) + frame.row(-1))
        and not any(column.str.contains(aside).any() for column in texts)
    )
    return frame if is_regular else None


def header_and_data(lines: Lines, header_line: int | None) -> tuple[list[Row], pl.DataFrame]:
    """The rows that name the columns (such as names, then units), and the rows of data."""
    text, is_comment = pl.col("text"), _is_comment(lines)
    is_blank = text.str.contains(rf"^[\s{pl.escape_regex(lines.joint)}]*$")
    frame = lines.frame.filter(~is_comment)
    rows = list(lines.rows(sample(frame)))
    if not (filled := [row for row in rows if "".join(row.cells).strip()]):
        raise ProblemError("it is empty.")
    pattern = _Pattern(filled, lines.separator == SPACES)
    kinds = "".join(pattern.kind(_unmarked(row)) for row in rows)
    if header_line is None:
        # A block of settings such as "Rate, 100" may look like data, but a blank row ends it.
        found = re.match(r"(?:[^DH]* (?=H.*[DL]))?.*?(?=([dlS] *|m)*[DL]|([dlm] *)+$)", kinds)
        start = found.end() if found else 0
        first = len(re.sub(r"H[-H]*[-T]*[- ]*$", "", kinds[:start]))
        header = [_unmarked(rows[i]) for i in range(first, start) if kinds[i] == "H"]
        header = header or _commented(lines, rows[start].line, pattern)
        is_split = all(re.fullmatch(r"(-?\d+(,\d+)?)?", row.raw) for row in rows[start:])
        if not header and kinds[:start].endswith("T") and is_split:
            header = [rows[start - 1]]  # The name of one column with decimal commas, perhaps.
        if header and pattern.width == 1 and header[0].line >= rows[0].line:
            start = len(kinds[:start].rstrip())  # Blank rows may be gaps.
        if not header and kinds[start] == "m":
            advice = f"If it names the columns, give --header-line {rows[start].line}."
            raise ProblemError(f"line {rows[start].line} mixes words and numbers. {advice}")
    else:
        header = list(map(_unmarked, lines.rows(lines.frame[: min(header_line, 1)])))
        start = int(rows[0].line == header_line)
        start += kinds[start:].startswith("-")
    if len(header) > 1:
        span = f"{header[0].line} to {header[-1].line}"
        warnings.warn(f"Lines {span} are read as headings; see --header-line.", stacklevel=1)
    frame = frame[: frame.select((~is_blank).arg_true().last()).item() + 1]
    last = map(pattern.kind, lines.rows(frame[start:].tail(10_000).reverse()))
    footer = "".join(takewhile(lambda kind: kind not in "DLd", last))[::-1]
    end = len(frame) - len(footer.lstrip("lmH"))
    is_total = text.str.contains(rf"(?i)^(sub-?)?total:?({pl.escape_regex(lines.joint)})") & (
        0 in pattern.wordless
    )
    body = frame[start:end]
    for row in lines.rows(pl.concat([body.filter(is_total), frame[end:]])):
        if what := {"S": "a total", "m": "a note"}.get(pattern.kind(row)):
            warnings.warn(f"Line {row.line} is {what}, and is left out.", stacklevel=1)
    if pattern.width > 1:
        return header, body.filter(~(is_blank | is_total))
    for line in body.filter(pl.col("raw").str.strip_chars() == "")["line"]:
        doubt = "which in a single column may be a missing value or nothing"
        raise ProblemError(f"line {line} is empty, {doubt}. Write NaN there, or delete the line.")
    return header, body


def _commented(lines: Lines, before: int, pattern: _Pattern) -> list[Row]:
    """The names, and perhaps units, in the last comments above the data."""
    above = lines.frame.head(before).filter(_is_comment(lines), pl.col("line") < before)
    rows = [row for row in map(_unmarked, lines.rows(above)) if pattern.kind(row) not in " -"]
    return list(takewhile(lambda row: pattern.is_header(row, len(rows) == 1), rows[:-3:-1]))[::-1]


def _is_comment(lines: Lines) -> pl.Expr:
    """Lines that start with #, or with a mark that opens the file, unless all rows do, as "#7"."""
    marks = "|".join(["#", *re.findall(r"^(?:%|!|//)", "".join(lines.frame["raw"].head(3)))])
    has_plain_rows = lines.frame["text"].tail(100_000)[1:].str.contains(r"^[^#]*\d").any()
    kept = r"^#([A-Z/0]+[!?]|N/A)" if has_plain_rows else r"^#[^\s#]"
    return pl.col("text").str.contains(rf"^\s*({marks})") & ~pl.col("text").str.contains(kept)


def _unmarked(row: Row) -> Row:
    """Without a comment's mark, or a lead-in such as "Data:"."""
    first, *rest = row.cells
    while rest and first and re.fullmatch(_LEAD_IN, first) and f"{first} " in row.raw:
        first, *rest = rest
    first, raw = (re.sub(_LEAD_IN, "", text) for text in (first, row.raw))
    return Row(row.line, raw.rstrip(), [first, *rest])


def _weight(run: list[Row]) -> int:
    """Its count of numbers, and more without words, as settings and prose have numbers too."""
    factor = 1 if _leads_with_label(run[0]) else 3 if any(map(is_label, run[0].cells)) else 20
    return factor * sum(is_number(cell) for row in run for cell in row.cells)


def _leads_with_label(row: Row) -> bool:
    return is_label(next(filterfalse(is_gap, row.cells), ""))


def _counts_up(cells: list[str]) -> bool:
    """Whether the names are years in a row, or pandas' 0, 1, 2 beside an index."""
    start = re.match(r"(?:,(?=0,)|[^,\d]+,(?=(?:19|20)\d\d,))(\d+)", ",".join(cells))
    return bool(start) and all(c == str(int(cells[1]) + k) for k, c in enumerate(cells[1:]))
