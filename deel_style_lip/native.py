"""Loads the native op, and decides for each call whether it or its portable twin runs."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from deel_style_lip import arguments, backend

if backend.TENSORFLOW:
    import tensorflow as tf
    from tensorflow.python.saved_model.save_context import in_save_context

T = TypeVar("T")
SETTING = "DEEL_STYLE_LIP_NATIVE"
_LIBRARY = Path(__file__).with_name("_ops.abi3.so")
_REMEDY = (
    "To build it, install a C++17 compiler on Linux and reinstall the package with "
    "`pip install --force-reinstall --no-deps --no-cache-dir <its source>`."
)
_stock_graph = contextvars.ContextVar("stock_graph", default=False)


@dataclasses.dataclass(frozen=True)
class NativeStatus:
    """Whether the native op is in use, and why or why not."""

    active: bool
    reason: str


def native_status() -> NativeStatus:
    """Loads the native op if need be, and says whether it is in use.

    `DEEL_STYLE_LIP_NATIVE` chooses what happens. `auto`, the default, warns once if the op will
    not load and uses its portable twin; `off` never loads it; `require` raises `RuntimeError`.
    """
    setting = arguments.one_of(
        SETTING, os.environ.get(SETTING) or "auto", ("auto", "off", "require")
    )
    if setting == "off":
        return NativeStatus(False, f"{SETTING}=off")
    if backend.TENSORFLOW:
        library, reason = _load()
    else:
        library, reason = None, "the op needs Keras's TensorFlow backend"
    if library is None and setting == "require":
        raise RuntimeError(f"{SETTING}=require, but the native op is not available: {reason}")
    if library is None and backend.TENSORFLOW:
        _warn_once(reason)
    return NativeStatus(library is not None, reason)


@contextlib.contextmanager
def stock_graph(wanted: bool = True) -> Iterator[None]:
    """Keeps the native op out of the graphs traced inside, which may be exported later."""
    token = _stock_graph.set(wanted or _stock_graph.get())
    try:
        yield
    finally:
        _stock_graph.reset(token)


def dispatch(native: Callable[[Any], T], twin: Callable[[], T]) -> T:
    """Returns `native(library)` where the op can run and will not be exported, else `twin()`."""
    if not native_status().active:
        return twin()
    library, _ = _load()
    if tf.executing_eagerly():
        return native(library)
    if _stock_graph.get() or in_save_context():
        return twin()
    # Decided when the graph is placed, not now: XLA and GPUs get the twin, even from a
    # function that was first traced for the CPU.
    return tf.__internal__.execute_fn_for_device({"CPU": lambda: native(library)}, twin)


def thread_count() -> int:
    """As many threads as TensorFlow's own kernels may use."""
    return (
        tf.config.threading.get_intra_op_parallelism_threads()
        or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
        or len(os.sched_getaffinity(0))
    )


@functools.cache
def _load() -> tuple[Any, str]:
    if not _LIBRARY.exists():
        return None, f"it was not built when the package was installed. {_REMEDY}"
    try:
        _refuse_truncated(_LIBRARY)
        library = tf.load_op_library(str(_LIBRARY))
        with tf.init_scope():
            sigmas, _, _ = library.deel_style_lip_power_iteration(
                [tf.constant([[3.0, 4.0]])], [tf.ones(2)], iterations=2, threads=1
            )
            if not abs(float(sigmas[0]) - 5) < 1e-5:
                raise ValueError("it gave a wrong result")
    except Exception as error:  # a foreign library can fail in any way
        return None, f"{_LIBRARY} will not load ({error}). {_REMEDY}"
    return library, f"loaded from {_LIBRARY}"


def _refuse_truncated(path: Path) -> None:
    """The system's loader dies of a bus error on a library that was cut short."""
    content = path.read_bytes()
    sections_offset, section_size, sections = struct.unpack_from("=40xQ10xHH", content)  # ELF64
    if len(content) < sections_offset + section_size * sections:
        raise ValueError("the file is damaged")


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"deel_style_lip runs without its native op: {reason} Results are the same, and power "
        f"iteration is slower. {SETTING}=off silences this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
