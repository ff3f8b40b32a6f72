"""Builds the native op. Everything else about the package is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import LinkError

TENSORFLOW_LIBRARY = "libtensorflow_framework.so.2"


class BuildOp(build_ext):
    """Links the op without TensorFlow, so that one binary serves every version of it.

    The op uses only TensorFlow's stable C API. Linking against an empty library with
    TensorFlow's soname makes the loader bind those calls to the copy that is running.
    """

    def build_extension(self, ext: Extension) -> None:
        stub = Path(self.build_temp) / TENSORFLOW_LIBRARY
        stub.parent.mkdir(parents=True, exist_ok=True)
        empty = ["-shared", f"-Wl,-soname,{TENSORFLOW_LIBRARY}", "-x", "c", "/dev/null"]
        try:
            subprocess.run([*self.compiler.compiler_so, *empty, "-o", stub], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise LinkError(f"no working compiler: {error}") from error
        ext.extra_link_args += ["-Wl,--no-as-needed", str(stub)]
        super().build_extension(ext)


OP = Extension(
    "deel_style_lip._ops",
    sources=["kernels/power_iteration.cc", "kernels/power_iteration_op.cc"],
    depends=["kernels/power_iteration.h", "kernels/tensorflow_c_api.h"],
    language="c++",
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fopenmp-simd", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,  # without a compiler the package installs and runs the portable twin
)

setup(ext_modules=[OP] if sys.platform == "linux" else [], cmdclass={"build_ext": BuildOp})
