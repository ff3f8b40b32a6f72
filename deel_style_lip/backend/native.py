"""Loads the native op, and decides for each call whether it or its portable twin runs."""

import dataclasses
import functools
import os
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deel_style_lip import backend
from deel_style_lip.backend import internals, tracing
from deel_style_lip.user_io import arguments

if backend.TENSORFLOW:
    import tensorflow as tf

SETTING = "DEEL_STYLE_LIP_NATIVE"
_LIBRARY = Path(__file__).parents[1] / "_ops.abi3.so"
_REMEDY = (
    "To build it, install a C++17 compiler on Linux and reinstall the package with "
    "`pip install --force-reinstall --no-deps --no-cache-dir <its source>`."
)
_GPU_REMEDY = (
    "To build them for this machine, install nvcc and run "
    "`pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <its source>`."
)


@dataclasses.dataclass(frozen=True)
class NativeStatus:
    """Whether the native op is in use, and why or why not.

    Attributes:
        active: whether the library of CPU kernels is loaded.
        reason: where it came from, or why it is not.
        gpu_kernels: the file of GPU kernels that was built for this TensorFlow, if there is one.
            Each is tried on the GPU at its first use.
    """

    active: bool
    reason: str
    gpu_kernels: Path | None = None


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
        _warn_once("its native op", reason)
    return NativeStatus(library is not None, reason, library and _gpu_library())


def dispatch[T](
    native: Callable[[Any], T],
    twin: Callable[[], T],
    gpu_trial: Callable[[Any, str], None] | None = None,
) -> T:
    """Returns `native(library)` where the op can run and will not be exported, else `twin()`.

    An op that has a GPU kernel passes `gpu_trial(library, device)`, which raises unless the op on
    that device equals its twin. It runs once on each GPU, so it must be the same object each time.
    """
    if not native_status().active:
        return twin()
    if not tf.executing_eagerly() and (
        not tracing.custom_ops_allowed(default=True) or internals.is_being_vectorized()
    ):
        return twin()  # TensorFlow can vectorise the twin, but could only loop over the op
    devices = ["CPU"]
    if gpu_trial and _gpu_libraries() and _gpus():
        if fault := _gpu_fault(gpu_trial):
            if os.environ.get(SETTING) == "require":
                raise RuntimeError(f"{SETTING}=require, but a GPU kernel is not available: {fault}")
            _warn_once("a GPU kernel", fault)
            return twin()  # on the CPU too, or TensorFlow might move the op to the faulty kernel
        devices.append("GPU")
    library, _ = _load()
    if tf.executing_eagerly():
        return native(library)
    # Decided when the graph is placed, not now: XLA and other devices get the twin, even from a
    # function that was first traced for the CPU.
    branches = dict.fromkeys(devices, lambda: native(library))
    return internals.by_device(branches, twin)


def on_cpu() -> bool:
    """Whether the ops are loaded, and no GPU could run a stock op in their place."""
    return native_status().active and not _gpus()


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
        _declare_no_gradients()
        with tf.init_scope(), tf.device("CPU:0"):
            sigmas, _, _ = library.deel_style_lip_power_iteration(
                [tf.constant([[3.0, 4.0]])], [tf.ones(2)], iterations=2, threads=1
            )
            if not abs(float(sigmas[0]) - 5) < 1e-5:
                raise ValueError("it gave a wrong result")
    except Exception as error:  # a foreign library can fail in any way
        return None, f"{_LIBRARY} will not load ({error}). {_REMEDY}"
    return library, f"loaded from {_LIBRARY}"


@functools.cache
def _declare_no_gradients() -> None:
    """The callers attach the gradients, but a persistent tape also asks each op in a function."""
    for name in ("PowerIteration", "SortPairs", "SwapPairs", "L2Pool", "L2PoolGradient"):
        tf.no_gradient(f"DeelStyleLip{name}")


def _gpus() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU")]


@functools.cache
def _gpu_libraries() -> list[Path]:
    return sorted(_LIBRARY.parent.glob("_cuda_for_*.so"))


@functools.cache
def _gpu_library() -> Path | None:
    """One built for another TensorFlow is never loaded: it could load, and then crash."""
    version = tf.__version__.replace(".", "_").replace("-", "")  # as pip spells 2.22.0-rc1
    return next((p for p in _gpu_libraries() if p.name == f"_cuda_for_{version}.abi3.so"), None)


@functools.cache
def _gpu_fault(trial: Callable[[Any, str], None]) -> str | None:
    """Loads the GPU kernels and tries one. Returns what is wrong, if anything is."""
    path = _gpu_library()
    if path is None:
        return f"the GPU kernels were built for another version of TensorFlow. {_GPU_REMEDY}"
    try:
        _refuse_truncated(path)
        tf.load_op_library(str(path))
        with tf.init_scope():
            for device in _gpus():
                trial(_load()[0], device)
    except Exception as error:
        return f"{path} does not work here ({error}). {_GPU_REMEDY}"
    return None


def _refuse_truncated(path: Path) -> None:
    """The system's loader dies of a bus error on a library that was cut short."""
    content = path.read_bytes()
    sections_offset, section_size, sections = struct.unpack_from("=40xQ10xHH", content)  # ELF64
    if len(content) < sections_offset + section_size * sections:
        raise ValueError("the file is damaged")


@functools.cache
def _warn_once(missing: str, reason: str) -> None:
    warnings.warn(
        f"deel_style_lip runs without {missing}: {reason} Results are the same, and power "
        f"iteration is slower. {SETTING}=off silences this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
