"""Gathers the site's pages in build/docs: those of docs/, the README's kin, and the tutorials."""

import posixpath
import re
import shutil
from pathlib import Path
from typing import Any

import jupytext

ROOT = Path(__file__).resolve().parents[2]
PAGES = ROOT / "build" / "docs"


def on_site(source: str) -> str:
    return re.sub(r"\.py$", ".md", source.removeprefix("docs/").replace("README", "index"))


def add(source: str, content: bytes) -> None:
    target = PAGES / on_site(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)


def add_page(source: str, markdown: str) -> None:
    """Links are written for the repository, and are pointed here at the same page on the site."""

    def moved(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[1]))
        return "](" + posixpath.relpath(on_site(target), posixpath.dirname(on_site(source)) or ".")

    add(source, re.sub(r"\]\(([\w./-]+\.(?:md|py|png))(?=[)#])", moved, markdown).encode())


def as_markdown(cell: Any) -> str:
    if cell.cell_type == "markdown":
        return cell.source
    names = re.findall(r'savefig\("(.+?)"\)', cell.source)
    pictures = [f"![What this cell draws](pictures/{name})" for name in names]
    return "\n\n".join([f"```python\n{cell.source}\n```", *pictures])


def sources(*patterns: str) -> dict[str, Path]:
    return {p.relative_to(ROOT).as_posix(): p for pattern in patterns for p in ROOT.glob(pattern)}


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for name, path in sources("*.md", "docs/**/*.md", "tutorials/*.md").items():
        add_page(name, path.read_text(encoding="utf-8"))
    for name, path in sources("docs/*.png", "tutorials/pictures/*.png").items():
        add(name, path.read_bytes())
    for name, path in sources("tutorials/*.py").items():
        notebook = jupytext.read(path)
        add(f"tutorials/{path.stem}.ipynb", jupytext.writes(notebook, "ipynb").encode())
        cells = [*map(as_markdown, notebook.cells), f"[This as a notebook]({path.stem}.ipynb)"]
        add_page(name, "\n\n".join(cells))
