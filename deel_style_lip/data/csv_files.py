"""Reads a CSV file with pandas, a part at a time, as spreadsheets and people save it."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd

from deel_style_lip.data import cells
from deel_style_lip.data.split import MOST_SAMPLES

SUFFIXES = (".csv", ".tsv", ".txt")
_ENCODING = "utf-8-sig"  # with or without a byte-order mark
_FIRST_LINES = 200  # from which the layout is read
_CELLS_PER_PART = 2**20
_DECIMAL_COMMA = r"^\s*([-+−]?\d*),(\d+(?:[eE][-+]?\d+)?)\s*$"
_TOTAL = r"(?i)((grand|sub)[ -]?)?totals?:?"
_DECIMAL_POINT = r"^\s*[-+−]?\d*\.\d+"
_THOUSANDS = r"^\s*[-+−]?[1-9]\d{{0,2}}([{}]\d{{3}})+\s*$"


def is_csv(name: str | Path) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


@dataclasses.dataclass(frozen=True)
class CsvFile:
    """The layout of a file.

    Attributes:
        names: those of its columns.
        skipped: the rows before its data, which are the header and any title above that.
    """

    path: Path
    separator: str
    decimal: str
    names: tuple[str, ...]
    skipped: int

    @classmethod
    def open(cls, path: str | Path) -> "CsvFile":
        """Finds the separator, the header and the decimal sign in the first lines."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"{path}: no such file or folder.")
        with _explained(path), path.open(encoding=_ENCODING, newline="") as file:
            lines = list(itertools.islice(file, _FIRST_LINES))
            splits = {sign: list(csv.reader(lines, delimiter=sign)) for sign in ";\t|,"}
        separator = max(splits, key=lambda sign: _fit(splits[sign]))
        rows = splits[separator]
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        if not any(filled):
            raise ValueError(f"{path}: the file is empty.")
        # A title fills few cells. The header fills all, but for that of an index.
        widest = max(filled)
        header = next(
            i for i, count in enumerate(filled) if count >= max(widest - 1, min(widest, 2))
        )
        names = _names(path, rows[header], header + 1)
        values = [cell for row in rows[header + 1 :] for cell in row]
        return cls(path, separator, _decimal_sign(values, separator), names, header + 1)

    def parts(self, as_text: Collection[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yields the rows that are not empty, indexed by their lines.

        Args:
            as_text: the columns that stay as they are written; by default all. Numbers are read
                several times faster in the others.
        """
        count = 0
        with _explained(self.path):
            reader = pd.read_csv(
                self.path,
                sep=self.separator,
                decimal=self.decimal,
                encoding=_ENCODING,
                header=None,
                names=[*self.names, ""],  # one more, for the cells of a row that is too long
                index_col=False,
                skiprows=self.skipped,
                skip_blank_lines=False,
                dtype=str if as_text is None else dict.fromkeys(as_text, str),
                keep_default_na=False,
                na_values=[""],
                chunksize=max(1, _CELLS_PER_PART // len(self.names)),
                low_memory=False,
            )
        with reader:
            while True:
                with _explained(self.path):
                    part = next(reader, None)
                    part = part if part is None else self._cleaned(part)
                if part is None:
                    break
                if (count := count + len(part)) > MOST_SAMPLES:
                    raise ValueError(f"{self.path}: it is past the limit of {MOST_SAMPLES:,} rows.")
                if len(part):
                    yield part
        if not count:
            raise ValueError(f"{self.path}: there are no rows below the header.")

    def _cleaned(self, part: pd.DataFrame) -> pd.DataFrame:
        part.index = pd.Index(part.index + self.skipped + 1, name="line")
        if (extra := part.pop("").notna()).any():
            raise ValueError(f"line {extra.idxmax()} has more cells than the header")
        texts = [name for name in part if part[name].dtype == "str"]
        for name in texts:
            column = part[name].str.strip().replace("", None)
            if self.decimal == ",":
                if (grouped := column.str.match(_THOUSANDS.format(".")).to_numpy()).any():
                    raise ValueError(
                        f"it has decimal commas, but {cells.place(column, grouped)} has "
                        f"{column[grouped].iloc[0]!r}. Save it without thousands separators"
                    )
                column = column.str.replace(_DECIMAL_COMMA, r"\1.\2", regex=True)
            part[name] = column
        part = part.dropna(how="all")
        if self.names[0] in texts and (is_total := part[self.names[0]].str.fullmatch(_TOTAL)).any():
            raise ValueError(f"line {is_total.idxmax()} holds totals, and is no sample. Remove it")
        return part


def _fit(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows a separator splits into the same number of cells, and that number."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _names(path: Path, header: list[str], line: int) -> tuple[str, ...]:
    names = [cell.strip() or f"Unnamed: {i}" for i, cell in enumerate(header)]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"{path}: line {line} must give each column a name of its own, but has {twice[0]!r} "
            "twice. A table needs a header."
        )
    numbers = pd.to_numeric(pd.Series(header).str.replace(",", "."), errors="coerce").dropna()
    # Years, wavelengths and the default names of pandas rise from each column to the next.
    may_be_names = (numbers.diff()[1:] > 0).all() and (len(numbers) > 10 or not (numbers % 1).any())
    if 2 * len(numbers) > len(header) and not may_be_names:
        raise ValueError(f"{path}: line {line} holds numbers, but a table needs a header of names.")
    return tuple(names)


def _decimal_sign(values: list[str], separator: str) -> str:
    """Semicolons go with decimal commas. Elsewhere a doubtful 1,234 stays text, and is refused."""
    commas = [value for value in values if re.match(_DECIMAL_COMMA, value)]
    certain = any(not re.match(_THOUSANDS.format(","), value) for value in commas)
    points = any(re.match(_DECIMAL_POINT, value) for value in values)
    return "," if certain and separator != "," or separator == ";" and not points else "."


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            yield
    except UnicodeDecodeError as error:
        raise ValueError(f'{path}: it is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except pd.errors.ParserWarning as error:
        raise ValueError(f"{path}: its rows have more cells than its header.") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {str(error).strip().rstrip('.')}.") from error
