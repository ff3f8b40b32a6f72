"""Builds the native op. Everything else about the package is in pyproject.toml."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

TENSORFLOW_LIBRARY = "libtensorflow_framework.so.2"
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for others since Turing.
ARCHITECTURES = "-gencode=arch=compute_75,code=[compute_75,sm_80,sm_90]"
VECTORIZED = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]  # results stay IEEE


def find_nvcc() -> str | None:
    """The one that `CUDACXX` names, else that on the path, in NVIDIA's wheel or in the toolkit."""
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named)
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin/nvcc")
    places = ["nvcc", *map(str, wheels), "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def run(*command: str | Path) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(str(error)) from error


class BuildOp(build_ext):
    def build_extension(self, ext: Extension) -> None:
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        if any(str(source).endswith(".cu") for source in ext.sources):
            self.build_for_gpu(ext)
        else:
            self.build_for_cpu(ext)

    def build_for_cpu(self, ext: Extension) -> None:
        """Links the op without TensorFlow, so that one binary serves every version of it.

        The op uses only TensorFlow's stable C API. Linking against an empty library with
        TensorFlow's soname makes the loader bind those calls to the copy that is running.
        """
        stub = Path(self.build_temp) / TENSORFLOW_LIBRARY
        empty = ["-shared", f"-Wl,-soname,{TENSORFLOW_LIBRARY}", "-x", "c", "/dev/null"]
        run(*self.compiler.compiler_so, *empty, "-o", stub)
        ext.extra_link_args += ["-Wl,--no-as-needed", str(stub)]
        super().build_extension(ext)

    def build_for_gpu(self, ext: Extension) -> None:
        """Builds the GPU kernels against the headers of the installed TensorFlow."""
        import tensorflow as tf

        nvcc = str(find_nvcc())
        flags = {
            ".cu": ["-std=c++17", "-O3", "--threads=2", ARCHITECTURES],
            ".cc": ["-DNDEBUG", "-w", *tf.sysconfig.get_compile_flags()],
        }

        def compiled(source: Path) -> str:
            target = f"{self.build_temp}/{source.name}.o"
            common = ["-Xcompiler=-fPIC,-fvisibility=hidden", "-c", str(source), "-o", target]
            run(nvcc, *flags[source.suffix], *common)
            return target

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compiled, map(Path, ext.sources)))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # TensorFlow exports a CUDA runtime of another version, so ours comes first and is hidden.
        runtime = [f"-L{Path(nvcc).parent.parent}/lib", "-lcudart_static"]
        runtime += ["-Xlinker=--exclude-libs,ALL", *tf.sysconfig.get_link_flags()]
        run(nvcc, "-shared", *objects, *runtime, "-o", library)


def extensions() -> list[Extension]:
    """Each is optional: without it the package installs, and runs the portable twin."""
    files = sorted(map(str, Path("kernels").iterdir()))
    cpu = Extension(
        "deel_style_lip._ops",
        sources=[file for file in files if file.endswith(".cc") and "_cuda" not in file],
        depends=[file for file in files if file.endswith(".h")],
        language="c++",
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", *VECTORIZED],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )
    # pip's build isolation hides TensorFlow, and so leaves the GPU kernels out.
    tensorflow = next(iter(importlib.metadata.distributions(name="tensorflow")), None)
    if tensorflow is None or find_nvcc() is None:
        return [cpu]
    gpu = Extension(
        "deel_style_lip._cuda_for_" + tensorflow.version.replace(".", "_"),
        sources=[file for file in files if file.endswith(("_cuda.cu", "_cuda_op.cc"))],
        py_limited_api=True,
        optional=True,
    )
    return [cpu, gpu]


setup(ext_modules=extensions() if sys.platform == "linux" else [], cmdclass={"build_ext": BuildOp})
