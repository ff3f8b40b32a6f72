"""The native code, built with AddressSanitizer, UBSan and ThreadSanitizer."""

import tensorflow as tf
from support import PROGRAMS, ROOT, needs_op, python, run

pytestmark = needs_op
KERNELS = ROOT / "kernels"
COMPILER = ["g++", "-std=c++17", "-O1", "-fopenmp-simd", "-pthread", "-I", KERNELS]
STRICT = ["-Wall", "-Werror"]
SANITIZED = [*COMPILER, *STRICT, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def test_the_cores_and_the_ops_around_them(tmp_path):
    sources = [file for file in KERNELS.glob("*.cc") if "_cuda" not in file.name]
    run(*SANITIZED, "-fPIC", "-c", *sources, cwd=tmp_path)
    cores = [file for file in tmp_path.glob("*.o") if not file.stem.endswith("_op")]
    for program, agreements in [("check_core.cc", 2), ("check_fused.cc", 1)]:
        run(*SANITIZED, PROGRAMS / program, *cores, "-o", tmp_path / "check")
        assert run(tmp_path / "check").stdout.count("agree") == agreements

    library = tmp_path / "ops.so"
    run(*SANITIZED, "-shared", *tmp_path.glob("*.o"), *tf.sysconfig.get_link_flags(), "-o", library)
    # Python is not built with the sanitizer, whose runtime must come first and must see C++'s.
    first = [
        run("g++", f"-print-file-name=lib{name}.so").stdout.strip() for name in ("asan", "stdc++")
    ]
    options = {"LD_PRELOAD": " ".join(first), "ASAN_OPTIONS": "detect_leaks=0"}
    assert "done" in python(PROGRAMS / "raw_ops.py", library, **options).stdout


def test_the_threads(tmp_path):
    sources = [PROGRAMS / "check_threads.cc", KERNELS / "threads.cc"]
    run(*COMPILER, *STRICT, "-fsanitize=thread", *sources, "-o", tmp_path / "check")
    fixed = ["setarch", "-R"]  # older sanitizers fail on the address randomisation of newer kernels
    prefix = fixed if run(*fixed, "true", check=False).returncode == 0 else []
    assert "done" in run(*prefix, tmp_path / "check").stdout


def test_the_source_of_the_gpu_core_on_an_emulated_gpu(tmp_path):
    sources = [PROGRAMS / "check_cuda.cu", *KERNELS.glob("*.cu")]
    flags = [
        "-O2",
        "-fsanitize=address",
        "--param=asan-stack=0",
        "-I",
        PROGRAMS / "check_cuda_on_cpu",
    ]
    run(*COMPILER, *flags, "-x", "c++", *sources, "-o", tmp_path / "check")
    assert run(tmp_path / "check", "--brief").stdout.count("agree") == 2
