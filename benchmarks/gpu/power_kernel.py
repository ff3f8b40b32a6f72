"""Times the CUDA core beside the memory's bandwidth and PyTorch, and compares it with its twin.

    python benchmarks/gpu/power_kernel.py

It needs nvcc, and PyTorch and JAX for CUDA, but no TensorFlow. Times are medians, between events
on the stream, of ten steps in float32.
"""

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leaves memory for PyTorch

import numpy as np
import torch

import deel_style_lip as lip

KERNELS = Path(__file__).resolve().parents[2] / "kernels"
STEPS = 10
SMALL = [(144, 32), (288, 64), (576, 128), (100, 10)]
WORK = {
    "24 small matrices": SMALL * 6,
    "400 small matrices": SMALL * 100,
    "Table 5's kernels": [(27, 128), (1152, 128), (1152, 256), (2304, 256), (2304, 512)]
    + [(4608, 512), (8192, 512), (512, 512), (512, 10)],
    "24 of 2048x2048": [(2048, 2048)] * 24,
} | {
    f"{rows}x{columns}": [(rows, columns)]
    for rows, columns in [(4096, 4096), (8192, 8192), (16384, 16384), (10001, 9001), (30001, 3001)]
    + [(200_000, 512), (1_000_000, 100), (2048, 50_000)]
}


@functools.cache
def core() -> Any:
    sources = [KERNELS / f"power_iteration_cuda{part}.cu" for part in ("", "_ctypes")]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, *sources, "-o", f"{folder}/core.so"], check=True)
        function = ctypes.CDLL(f"{folder}/core.so").power_iteration
    pointer, number = ctypes.c_void_p, ctypes.c_int
    function.argtypes = [pointer, number, number, pointer, pointer, ctypes.c_size_t]
    function.restype = ctypes.c_char_p
    return function


class Batch:
    """Calling it queues the core on these matrices, from the default start."""

    def __init__(self, matrices: list[Any]) -> None:
        empty = functools.partial(torch.zeros, device="cuda")
        self.matrices, self.sigmas, self.scratch = matrices, empty(len(matrices)), empty(2**24)
        self.starts, self.lefts, self.rights = (
            [empty(matrix.shape[axis]) for matrix in matrices] for axis in (1, 0, 1)
        )
        arrays = zip(matrices, self.starts, self.sigmas, self.lefts, self.rights, strict=True)
        self.problems = np.array(
            [[m.data_ptr(), *m.shape, *(x.data_ptr() for x in others)] for m, *others in arrays]
        )

    def __call__(self) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        where = (stream, self.scratch.data_ptr(), self.scratch.nbytes)
        if error := core()(self.problems.ctypes.data, len(self.problems), STEPS, *where):
            raise RuntimeError(error.decode())


def torch_loop(matrices: list[Any]) -> None:
    for matrix in matrices:
        vector = matrix.new_ones(matrix.shape[1])
        for _ in range(STEPS):
            left = matrix @ vector
            vector = (left / left.norm()) @ matrix
        vector.norm()


def milliseconds(function: Callable[[], Any], repeats: int = 11) -> float:
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[1:])


def as_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    """Capture fails if the function waits for the device or leaves the stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def compare_with_twin() -> None:
    shapes = [(1, 1), (1, 9), (9, 1), (130, 64), (2100, 1024), (40, 20_000)]
    matrices = [torch.randn(shape, device="cuda") for shape in shapes]
    matrices += [matrices[i] * scale for i in (3, 4) for scale in (1e30, 1e-30, 0)]
    batch = Batch(matrices)
    as_graph(batch)()
    sigmas, rights = lip.linalg.power_iteration([m.cpu().numpy() for m in matrices], STEPS)
    tolerance = 100 * float(np.finfo("float32").eps)
    np.testing.assert_allclose(batch.sigmas.cpu(), sigmas, rtol=tolerance)
    np.testing.assert_allclose(torch.cat(batch.rights).cpu(), np.hstack(rights), atol=tolerance)
    print(f"replayed from a CUDA graph, it equals its twin on {len(matrices)} matrices")


def main() -> None:
    torch.manual_seed(0)
    source = torch.randn(2**29, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / milliseconds(copy)
    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {bandwidth / 1e9:.2f} TB/s")
    for name, shapes in WORK.items():
        matrices = [torch.randn(shape, device="cuda") for shape in shapes]
        loop = functools.partial(torch_loop, matrices)
        ours, theirs = milliseconds(Batch(matrices)), milliseconds(loop, 3)
        replayed = milliseconds(as_graph(loop), 3)
        share = STEPS * sum(matrix.nbytes for matrix in matrices) / ours / bandwidth
        print(
            f"{name}: {ours:.3f} ms, {share:.0%} of that bandwidth, {theirs / ours:.1f}x faster "
            f"than a PyTorch loop, {replayed / ours:.1f}x than its CUDA graph",
            flush=True,
        )
    compare_with_twin()


if __name__ == "__main__":
    main()
