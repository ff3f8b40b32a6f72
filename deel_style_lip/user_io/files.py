"""Writing a file or folder so that a failure, or a kill, leaves the earlier one whole."""

import contextlib
import ctypes
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # see rename(2)


def check_free(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises `FileExistsError` if writing this file would lose something unasked."""
    if Path(path).is_dir():
        raise FileExistsError(f"{path} is a folder. Choose another path.")
    if Path(path).exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another path, or pass `overwrite=True` "
            "(--overwrite in the command)."
        )
    check_writable(path)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises `OSError` if nothing can be created at this path. It leaves nothing behind."""
    folder = next(parent for parent in Path(path).resolve().parents if parent.exists())
    with _named(path):
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def owned(folder: Path) -> Iterator[None]:
    """Creates a folder, and keeps other commands out of it until this one ends or is killed.

    A folder that it created goes again if it stays empty.
    """
    import fcntl  # not on Windows, where the rest of the package can still be imported

    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with _named(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    with contextlib.ExitStack() as stack:
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"{folder} is in use by another command. Wait for it, or choose another folder."
            ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                for path in created:
                    path.rmdir()


def remove_drafts(destination: Path) -> None:
    """Removes what killed writes to this path have left. The caller must own its folder."""
    for draft in destination.parent.glob(f"{glob.escape(_draft_prefix(destination))}*"):
        shutil.rmtree(draft, ignore_errors=True)


def _draft_prefix(destination: Path) -> str:
    return f".staging-{destination.name[:40]}-"


@contextlib.contextmanager
def _named(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the user's own path in an error, in place of a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write, and moves what was written to `destination` on success.

    The path lies in a hidden folder beside the destination: on the same file system, so that
    the move is a rename, and out of sight of a model server that watches for numbered folders.
    A folder replaces a folder, but any file there that the new one does not have stays.
    """
    target = Path(destination).resolve()
    with _named(destination):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_draft_prefix(target), dir=target.parent) as folder:
            draft = Path(folder) / Path(os.path.abspath(destination)).name  # noqa: PTH100 - not a link's target
            yield draft
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with file.open("rb+") as written:
                    os.fsync(written)  # a network disk may only now say that it is full
            _move(draft, target)


def _move(draft: Path, target: Path) -> None:
    if not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
    elif not all((draft / path.relative_to(target)).exists() for path in target.rglob("*")):
        # Entry by entry, and last the one by which a SavedModel is known.
        for entry in sorted(draft.iterdir(), key=lambda path: path.name == "saved_model.pb"):
            _move(entry, target / entry.name)
    elif not _exchanged(draft, target):  # a rename cannot replace a full folder
        _exchange_in_steps(draft, target)


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two paths in one step, if the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return swap is not None and swap(*paths, _RENAME_EXCHANGE) == 0


def _exchange_in_steps(draft: Path, target: Path) -> None:
    earlier = target.rename(f"{draft.parent}-earlier")
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise
    earlier.rename(draft)
