"""Builds every Cython module. A module names the C files it needs in a `# distutils: sources` line."""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = cythonize(
    Extension("*", ["src/**/*.pyx"], include_dirs=["csrc"], extra_compile_args=["-O2", "-g0"]),
    build_dir="build/cython",
    include_path=["src"],
    compiler_directives={"language_level": 3},
)
setup(ext_modules=extensions, options={"build_ext": {"parallel": os.cpu_count()}})
