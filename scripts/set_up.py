"""The Makefile's set-up steps. They need only the standard library.

create            makes .venv, which borrows the packages of this Python if torch is among them
install EXTRA...  builds the package into .venv, with these extras of pyproject.toml
run COMMAND...    runs a command with hipRTC, which is fetched into .rocm if there is no ROCm
test ARG...       runs pytest likewise, with torchao 0.15 in a folder of its own
"""

import ast
import importlib
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
ROCM = ROOT / ".rocm"
HIPRTC_PACKAGE = "hip-runtime-amd=6.3.3"
# The last release with FPx. The tests also need the current one, so this one lies apart.
TORCHAO_015 = VENV / "torchao-0.15"
TORCHAO_015_PACKAGE = "torchao==0.15.0"
OLDEST_PYTHON = (3, 10)
OLDEST_TORCH = (2, 10)


def say(message: str) -> None:
    print(f"set-up: {message}", file=sys.stderr, flush=True)


def torch_version() -> "str | None":
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        sys.exit(
            f"set-up: {sys.executable} has torch {version}, and 2.10 or later is needed. "
            "Upgrade it, or choose another Python with `make PYTHON=...`."
        )
    return version


def create() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("set-up: Python 3.10 or later is needed. Choose one with `make PYTHON=...`.")
    version = torch_version()
    if subprocess.run([sys.executable, "-m", "venv", VENV]).returncode != 0:
        # Make would take what is left for a finished environment.
        (VENV / "bin/python").unlink(missing_ok=True)
        sys.exit(f"set-up: {sys.executable} cannot make a virtual environment")
    if version is None:
        say(f"{sys.executable} has no torch, so PyPI's will be installed in .venv")
        return

    # --system-site-packages would reach the base Python, and not an active virtual environment.
    say(f"using torch {version} of {sys.executable}")
    known = [site.getusersitepackages(), *site.getsitepackages()]
    folders = [folder for folder in sys.path if folder in known]
    packages = VENV / "lib/python{}.{}/site-packages".format(*sys.version_info)
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    # It is read first, so that our editable install overrides any that is borrowed.
    (packages / "0-borrowed.pth").write_text("".join(lines))
    (VENV / "borrowed-bin").symlink_to(sysconfig.get_path("scripts"))


def pip_install(*arguments: str) -> None:
    # An exact version makes pip fail, where it would otherwise put PyPI's torch over the user's.
    version = torch_version()
    pinned = [f"torch=={version}"] if version else []
    quiet = ["--quiet"] if version else []
    # Compiling all of torch's modules takes minutes, and most are never imported.
    lazy = [] if sys.dont_write_bytecode else ["--no-compile"]
    command = [sys.executable, "-m", "pip", "install", *lazy, *quiet, *pinned, *arguments]
    if subprocess.run(command, cwd=ROOT).returncode != 0:
        sys.exit(f"set-up: pip failed to install {' '.join(arguments)}")


def requirements_of(*extras: str) -> list[str]:
    importlib.invalidate_caches()
    # On Python 3.10, tomli has come with scikit-build-core.
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(name for extra in extras for name in optional[extra])]


def install_requirements(*requirements: str) -> None:
    # uv fetches torch in a quarter of pip's time. It neither reads pip's settings nor sees borrowed
    # packages, so it is used only if it has been put in .venv, as CI does.
    uv = VENV / "bin/uv"
    if uv.exists() and torch_version() is None:
        command = [str(uv), "pip", "install", "--quiet", "--python", sys.executable, *requirements]
        if subprocess.run(command).returncode == 0:
            return
        say("uv failed, so pip will try")
    pip_install(*requirements)


def install(*extras: str) -> None:
    say(f"building the package, and installing what `make {' '.join(extras)}` needs")
    # Python 3.10 has no tomllib.
    requires = (ROOT / "pyproject.toml").read_text().partition("\nrequires = ")[2]
    pip_install("cmake", "ninja", *ast.literal_eval(requires[: requires.index("]") + 1]))
    # Build tools and a build folder that stay in place let the next build redo only what changed.
    os.environ["SKBUILD_BUILD_DIR"] = str(ROOT / "build")
    # Downloading and unpacking torch takes as long as the build, which does not need it.
    with ThreadPoolExecutor() as pool:
        requirements = pool.submit(install_requirements, *requirements_of(*extras))
        pip_install("--no-build-isolation", "--no-deps", "--editable", ".")
        requirements.result()


def has_hiprtc() -> bool:
    from torch_fpx_backend._native import core

    try:
        core.compiler_path(core.Vendor.amd)
    except core.LibraryNotFound:
        return False
    except RuntimeError as error:
        sys.exit(f"set-up: {error}")
    return True


def fetch_hiprtc() -> "str | None":
    """Returns why hipRTC cannot be had, or None once it is in .rocm."""
    finished = ROCM / "installed"
    if finished.exists():
        return None
    if platform.machine() != "x86_64":
        return f"conda-forge has no hipRTC for {platform.machine()}"
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool is None:
        return "none of micromamba, mamba and conda is on PATH to fetch hipRTC"

    say(f"there is no ROCm, so {tool} fetches hipRTC into .rocm (about 450 MB)")
    shutil.rmtree(ROCM, ignore_errors=True)
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    if subprocess.run([tool, "create", "--prefix", ROCM, *options, HIPRTC_PACKAGE]).returncode:
        return f"{tool} failed to fetch {HIPRTC_PACKAGE}"
    finished.touch()
    return None


def fetch_torchao_015() -> bool:
    finished = TORCHAO_015 / "installed"
    if finished.exists():
        return True
    say(f"installing {TORCHAO_015_PACKAGE} in {TORCHAO_015.relative_to(ROOT)}")
    shutil.rmtree(TORCHAO_015, ignore_errors=True)
    options = ["--quiet", "--no-compile", "--no-deps", "--target", str(TORCHAO_015)]
    command = [sys.executable, "-m", "pip", "install", *options, TORCHAO_015_PACKAGE]
    if subprocess.run(command).returncode != 0:
        return False
    finished.touch()
    return True


def warn_of_an_unused_amd_gpu() -> None:
    if not Path("/dev/kfd").exists():
        return
    import torch

    if torch.version.hip is None:
        say(
            f"torch {torch.__version__} cannot use this machine's AMD GPU. To use it, install a "
            "ROCm build from pytorch.org, and run `make clean`."
        )


def run(*command: str) -> None:
    warn_of_an_unused_amd_gpu()
    if not has_hiprtc():
        obstacle = fetch_hiprtc()
        if obstacle is None:
            os.environ["FPX_HIPRTC"] = str(ROCM / "lib/libhiprtc.so")
        elif os.environ.get("FPX_REQUIRE_HIPRTC"):
            sys.exit(f"set-up: FPX_REQUIRE_HIPRTC is set, but there is no ROCm and {obstacle}")
        else:
            say(f"compiling for AMD GPUs is skipped: there is no ROCm, and {obstacle}")
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    os.execv(command[0], command)


def test(*arguments: str) -> None:
    if not os.environ.get("FPX_TORCHAO_015"):
        if fetch_torchao_015():
            os.environ["FPX_TORCHAO_015"] = str(TORCHAO_015)
        else:
            say(f"pip failed to install {TORCHAO_015_PACKAGE}, so its tests cannot run")
    # Threads that spin while they wait would take the cores from the tests' other processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    run(sys.executable, "-m", "pytest", *arguments)


if __name__ == "__main__":
    step, *rest = sys.argv[1:] or [""]
    if step not in ("create", "install", "run", "test"):
        sys.exit(__doc__)
    globals()[step](*rest)
