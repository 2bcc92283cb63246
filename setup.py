"""Builds `csrc/` into a static library, and every Cython module against it."""

import os
import shlex
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Whatever is in CFLAGS comes last, and so wins.
FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-fno-plt", *shlex.split(os.environ.get("CFLAGS", ""))]
sources = sorted(str(path) for path in Path("csrc").glob("*.c"))
headers = sorted(str(path) for path in Path("csrc").glob("*.h"))

modules = Extension(
    "*", ["src/**/*.pyx"], include_dirs=["csrc"], extra_compile_args=FLAGS, depends=sources + headers
)
directives = {"language_level": 3, "auto_pickle": False, "autotestdict": False}
setup(
    libraries=[("slotwise", {"sources": sources, "cflags": FLAGS, "obj_deps": {"": headers}})],
    ext_modules=cythonize(
        modules, build_dir="build/cython", include_path=["src"], compiler_directives=directives
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
