import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import runs

PROJECT = tomllib.loads((runs.ROOT / "pyproject.toml").read_text())["project"]
LINUX = {"sys_platform": "linux", "platform_machine": "x86_64"}


def that_apply(lines, extra=""):
    found = map(Requirement, lines)
    return [r for r in found if not r.marker or r.marker.evaluate(LINUX | {"extra": extra})]


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_what_an_extra_needs_is_pinned_to_a_version_that_it_allows(extra):
    pins = {pin.name: pin for pin in that_apply((runs.ROOT / "constraints.txt").read_text().splitlines())}
    needed = that_apply([*PROJECT["dependencies"], *PROJECT["optional-dependencies"][extra]])
    for jax_extra in [name for requirement in needed if requirement.name == "jax" for name in requirement.extras]:
        needed += that_apply(importlib.metadata.requires("jax"), jax_extra)
    for requirement in (requirement for requirement in needed if requirement.name != PROJECT["name"]):
        (pin,) = pins[canonicalize_name(requirement.name)].specifier
        if requirement.name not in ("jaxlib", "libtpu") and not requirement.name.startswith("jax-"):  # JAX picks these.
            assert pin.version in requirement.specifier, requirement
