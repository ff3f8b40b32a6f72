"""A report, and its two files."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from deel_style_lip.user_io import files

FORMAT = 2


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found.

    Attributes:
        data: all of it, as JSON data. The page is drawn from this alone.
    """

    data: dict[str, Any]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads the JSON file that `save` wrote."""
        try:
            data = json.loads(Path(path).read_bytes())
            newer = data["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}: not the JSON file of a report, or a damaged one.") from error
        if newer:
            raise ValueError(f"{path}: written by a newer deel_style_lip. Upgrade to read it.")
        return cls(data)

    @property
    def passed(self) -> bool:
        """Whether every requirement is met."""
        return all(item["met"] for item in self.data["requirements"])

    def html(self) -> str:
        """The page. It runs no script and fetches nothing."""
        from deel_style_lip.report import page  # its libraries are slow to import

        return page.rendered(self.data)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the page to `path`, and the data beside it, with the suffix `.json`."""
        page_path, data_path = destinations(path, overwrite)
        with files.staged(page_path) as page_draft, files.staged(data_path) as data_draft:
            page_draft.write_text(self.html(), encoding="utf-8", errors="xmlcharrefreplace")
            data_draft.write_text(json.dumps(self.data, indent=1, allow_nan=False) + "\n")

    def __repr__(self) -> str:
        verdict = "met" if self.passed else "not met"
        return (
            f"<Report on {self.data['model']['subject']}: {self.data['data']['samples']} samples"
            f"{f', requirements {verdict}' if self.data['requirements'] else ''}>"
        )


def destinations(path: str | os.PathLike[str], overwrite: bool) -> tuple[Path, Path]:
    """The two files of a report. It raises if writing them would lose something unasked."""
    page_path = Path(path)
    if page_path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{page_path}: the name of a report must end in .html.")
    paths = page_path, page_path.with_suffix(".json")
    for file in paths:
        files.check_free(file, overwrite)
    if paths[1].exists():  # the user did not name this one, so it must be a report's
        try:
            Report.load(paths[1]).passed  # noqa: B018
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(f"{paths[1]} is not a report's. Choose another name.") from None
    return paths
