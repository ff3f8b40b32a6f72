"""Reads the command line, runs a command and reports a mistake in one line."""

import argparse
import contextlib
import importlib.metadata
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

PROGRAM = "deel-style-lip"
_DATA = (
    "a .csv file, a TensorFlow Datasets name, an .npz (x and y, or x_train, y_train, x_test and "
    "y_test), a folder with one folder of images per class, or 'digits'"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    name, debug = options.pop("command"), options.pop("traceback")
    try:
        with contextlib.nullcontext() if debug else _quiet_tensorflow():
            # Only now, so that `--help` and a wrong option do not wait for TensorFlow.
            return importlib.import_module(f"deel_style_lip_cli.{name}").run(**options) or 0
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if debug:
            raise
        expected = isinstance(error, ValueError | OSError | ModuleNotFoundError)
        hint = "" if expected else f" ({type(error).__name__}; --traceback shows where)"
        print(f"{PROGRAM}: error: {_one_line(error)}{hint}", file=sys.stderr)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message} (see '{self.prog} --help')\n")


class _Tolerances(argparse.Action):
    """Collects `name=size` pairs into a dictionary, or plain sizes into a number or a list."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: Any = None) -> None:
        pairs, earlier = [value.rpartition("=") for value in values], options.tolerance
        try:
            sizes = [_number(float, "a size of 0 or more", zero=True)(size) for *_, size in pairs]
        except argparse.ArgumentTypeError as error:
            parser.error(f"argument --tolerance: {error}")
        if all(sign for _, sign, _ in pairs) and isinstance(earlier, dict | None):
            names = [name for name, *_ in pairs]
            options.tolerance = (earlier or {}) | dict(zip(names, sizes, strict=True))
        elif earlier is None and not any(sign for _, sign, _ in pairs):
            options.tolerance = sizes if len(sizes) > 1 else sizes[0]
        else:
            parser.error("argument --tolerance: give each size a column, as in heat=0.5, or none")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Train, certify and export networks with a proven Lipschitz bound.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("deel_style_lip")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    radius = _number(float, "a radius above 0")
    count = _number(int, "a whole number above 0")

    def command(name: str, summary: str) -> Callable[..., object]:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--traceback", action="store_true", help="show logs and full errors")
        if name in ("certify", "export"):
            sub.add_argument("model", type=Path, help="a .keras file")
            sub.add_argument(
                "--classes",
                nargs="+",
                metavar="NAME",
                help="the labels, in the order of the outputs",
            )
            sub.add_argument(
                "--threshold",
                type=float,
                nargs="+",
                help="for one output or for labels, the output above which the answer is yes",
            )
        if name in ("train", "certify"):
            sub.add_argument(
                "--target",
                nargs="+",
                action="extend",
                metavar="COLUMN",
                help="what a table's model predicts",
            )
            sub.add_argument(
                "--ignore-class",
                type=int,
                metavar="N",
                help="the label of pixels that have no class",
            )
            sub.add_argument(
                "--divide-by",
                type=_number(float, "a number above 0"),
                metavar="N",
                help="the model takes the stored values divided by N; needed if that is ambiguous",
            )
            sub.add_argument(
                "--split",
                metavar="NAME",
                help="the split to score (default: the one that its name shows to be held out)",
            )
        if name != "info":
            sub.add_argument(
                "--task",
                choices=("classes", "labels", "pixels", "regression"),
                help="what the outputs are, where the targets or the model leave a doubt",
            )
            sub.add_argument(
                "--tolerance",
                nargs="+",
                action=_Tolerances,
                metavar="COLUMN=SIZE",
                help="how far each column can be off, in its own units; or one number for all. "
                "Radii then count in tolerances",
            )
            sub.add_argument(
                "--norm",
                type=str.lower,
                choices=("l2", "l1", "linf"),
                help=(
                    "that of all radii; in linf, all columns move at once (default: the model's, "
                    "or l2)"
                ),
            )
            sub.add_argument("--overwrite", action="store_true", help="replace earlier output")
        return sub.add_argument

    add = command("train", "train a model, certify it, and write it ready to serve")
    add("--data", default="digits", help=f"{_DATA} (the default: scikit-learn's, no network)")
    add(
        "--epsilon",
        type=radius,
        help="the radius to certify, with 8-bit images scaled to [0, 1] "
        "(default: one tolerance, or a tenth of the data's spread)",
    )
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--categorical", help="columns whose numbers are codes for categories", **names)
    add("--drop", help="columns to leave out", **names)
    add(
        "--recipe",
        choices=("quick", "best", "verified", "paper"),
        default="quick",
        help="best trains for longer; verified trains a ReLU network for certify --verify; "
        "paper is the hKR paper's method (default: %(default)s)",
    )
    add("--out", type=Path, default=Path("lipschitz-model"), help="default: %(default)s")
    add("--epochs", type=count, help="default: chosen from the amount of data")
    add("--image-size", type=count, nargs=2, metavar=("H", "W"), help="resize images to this")
    add("--seed", type=int, default=0, help="default: %(default)s")

    add = command("certify", "print a model's certified accuracy, and write an audit report")
    add("--data", required=True, help=f"{_DATA}; its held-out split, if it has splits")
    add(
        "--epsilon",
        type=_number(float, "a radius of 0 or more", zero=True),
        nargs="+",
        action="extend",
        help="radii, in the units of the model's input (default: the one it was trained for)",
    )
    add(
        "--require",
        nargs="+",
        action="extend",
        default=[],
        metavar="SHARE@RADIUS",
        help="exit with status 3 unless this certified accuracy is reached, as in 0.9@0.3; "
        "fault=0.9@0.3 is for one class, and error=2.5@1 for a regression",
    )
    add("--verify", action="store_true", help="prove more, with a slower bound for each input")
    add(
        "--input-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="for --verify: the range of the model's inputs, such as 0 1",
    )
    add("--seconds", type=_number(float, "a time above 0"), help="for --verify: when to give up")
    add("--report", type=Path, metavar="FILE.html", help="write a page, and FILE.json beside it")
    add(
        "--attacked",
        type=_number(int, "a whole number", zero=True),
        metavar="N",
        help="how many inputs the report attacks (default: 16 to 1,000, by the model's size)",
    )
    add("--float32", action="store_true", help="certify the float32 export of a 16-bit model")
    add("--out", type=Path, metavar="FILE.csv", help="write each sample's prediction and radius")
    add("--plot", type=Path, metavar="FILE", help="draw certified accuracy against radius")

    add = command("export", "write a model to serve, which returns logits, prediction and radius")
    add(
        "--out",
        type=Path,
        required=True,
        help="a folder for a SavedModel, such as served/1; or a .tflite or .onnx file",
    )
    add(
        "--epsilon",
        type=radius,
        help="for a regression, the radius of the intervals that it returns",
    )
    add("--step", action="store_true", help="write one step of a recurrent model, with its state")

    add = command("info", "show the installation and, given a model, its Lipschitz bound")
    add("model", type=Path, nargs="?", help="a .keras file")
    return parser


def _number(kind: type, expected: str, zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if math.isfinite(value) and (value > 0 or (zero and value == 0)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, but received {text!r}")

    return parse


@contextlib.contextmanager
def _quiet_tensorflow() -> Iterator[None]:
    """Drops what C++ code writes to standard error, and keeps what Python writes.

    TensorFlow logs several lines as it starts, whatever `TF_CPP_MIN_LOG_LEVEL` says.
    """
    with (
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as terminal,
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stderr(terminal),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *_, **__: print(
            f"{PROGRAM}: warning: {_one_line(message)}", file=sys.stderr
        )
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)


def _one_line(message: object) -> str:
    """Without line breaks, and without the colour codes that Keras adds."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(message)).split())
