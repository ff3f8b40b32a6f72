"""Streams a folder of images: `<class>/<image>`, or `<split>/<class>/<image>`."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deel_style_lip.data import images, rows
from deel_style_lip.data.images import Size
from deel_style_lip.data.split import WHOLE, Source, Split, role

_MOST_THREADS = 8  # each holds a whole photograph

Labelled = list[tuple[Path, str]]


def source(root: Path, size: Size | None) -> Source:
    """Lists the images. They will be brought to `size`, or else to their most common size."""
    files = sorted(_files(root, ()))
    found = [(path, path.relative_to(root).parts) for path in files if images.is_image(path)]
    # A class may be called "train", too: a split is a folder that holds folders of images.
    nested = sorted({parts[0] for _, parts in found if len(parts) > 2})
    flat = {parts[0] for _, parts in found if len(parts) == 2} - {*nested}
    splits: dict[str, Labelled] = collections.defaultdict(list)
    has_splits = any(role(name) and name != WHOLE for name in nested)
    for path, parts in found:
        if len(parts) > 1 + has_splits:
            splits[parts[0] if has_splits else WHOLE].append((path, parts[has_splits]))
    unlabelled = sorted(flat) if has_splits else []
    read = {path for samples in splits.values() for path, _ in samples}
    notes = _skipped(
        [p for p in files if p not in read and p.relative_to(root).parts[0] not in unlabelled]
    )
    if not splits:
        advice = f"{root}: found no images. Put them in one folder per class."
        raise ValueError(" ".join([advice, *notes]))
    return Source(
        str(root),
        tuple(splits),
        lambda names: _opened(root, {name: splits[name] for name in names}, size),
        unlabelled=tuple(unlabelled),
        full_scale=255.0,
        notes=notes,
    )


def _opened(root: Path, splits: dict[str, Labelled], size: Size | None) -> list[Split]:
    headers = {path: images.header(path) for samples in splits.values() for path, _ in samples}
    size = size or collections.Counter(h.size for h in headers.values()).most_common(1)[0][0]
    maybe_coloured = (images.pixels(path) for path, header in headers.items() if not header.grey)
    shape = (*size, 3 if any((x != x[..., :1]).any() for x in maybe_coloured) else 1)

    def opened(name: str, samples: Labelled) -> Split:
        changed = sum(headers[path].size != size for path, _ in samples)
        note = f"Resized {changed} of {len(samples)} images to {shape[0]}x{shape[1]}."
        return Split(
            name,
            str(root if name == WHOLE else root / name),
            (len(samples), *shape),
            np.dtype(np.uint8),
            functools.partial(_read, samples, shape),
            notes=(note,) if changed else (),
            counts=collections.Counter(label for _, label in samples),
        )

    return [opened(*item) for item in splits.items()]


def _read(samples: Labelled, shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    size = min(max(rows.chunk_size(shape), threads), 1024)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), size):
            paths, labels = zip(*samples[start : start + size], strict=True)
            decoded = pool.map(lambda path: images.resized(images.pixels(path), shape), paths)
            yield np.stack(list(decoded)), np.array(labels)


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """All that is not hidden below a folder, through links. A link that loops counts as a file."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir() and path.resolve() not in above:
            yield from _files(path, above)
        else:
            yield path


def _skipped(others: list[Path]) -> tuple[str, ...]:
    """A note on the other files, since one may be a sample in a format that is not read."""
    if not others:
        return ()
    examples = {path.suffix.lower(): str(path) for path in reversed(others)}
    return (
        f"Skipped {len(others)} file(s) of other formats, outside a class's folder or behind a "
        f"broken link, such as {', '.join(sorted(examples.values())[:3])}.",
    )
