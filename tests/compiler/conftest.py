import pytest
from compiler.amd_builds import Clang, HipRtc, Toolchain


@pytest.fixture(scope="session")
def clang():
    return Clang()


@pytest.fixture(scope="session")
def toolchains():
    return {}


@pytest.fixture
def toolchain(request, toolchains):
    """Takes a name of amd_builds.TOOLCHAINS as an indirect parameter."""
    compiler, target = request.param.split("-")
    found = request.getfixturevalue(compiler)
    if request.param not in toolchains:
        toolchains[request.param] = Toolchain(found if compiler == "clang" else HipRtc(), target)
    return toolchains[request.param]
