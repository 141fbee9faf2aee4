"""The versions that a run records, so that its result can be traced and repeated."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from .toolbox import __version__

_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate", "av", "bitsandbytes", "torchao")


@cache
def installed_versions() -> dict[str, str]:
    """Return the versions of cogtune, Python and the libraries that decide a run's numbers, by name."""
    versions = {"cogtune": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def describe_versions() -> str:
    return ", ".join(f"{name} {number}" for name, number in installed_versions().items())
