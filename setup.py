"""Builds the Cython core, and puts the start-up hook beside the package."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

HOOK = "matex_comm.pth"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]
sanitized = bool(os.environ.get("MATEX_BUILD_SANITIZED"))


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file(HOOK, os.path.join(self.build_lib, HOOK))


class EditableWithHook(editable_wheel):
    """An editable wheel takes nothing from `build_py`, so the hook joins its unpacked files."""

    def _run_build_commands(self, dist_name: str, unpacked: str, *folders: str) -> object:
        self.copy_file(HOOK, os.path.join(unpacked, HOOK))
        return super()._run_build_commands(dist_name, unpacked, *folders)


core = Extension(
    "matex_comm._core",
    ["matex_comm/_core.pyx"],
    depends=sorted(map(str, Path("matex_comm/core").rglob("*.pxi"))),
    libraries=["dl", "m", "pthread"],
    extra_compile_args=["-O1", *SANITIZERS] if sanitized else ["-O3", "-g0", "-fno-math-errno"],
    extra_link_args=SANITIZERS if sanitized else [],
)

setup(
    ext_modules=cythonize([core], build_dir="build"),
    cmdclass={"build_py": BuildWithHook, "editable_wheel": EditableWithHook},
    # A folder of its own, or an ordinary build would take the sanitized core as up to date.
    options={"build": {"build_base": "build/sanitized"}} if sanitized else {},
)
