"""Checks the release of a package whose private methods an integration overrides."""

import importlib
import importlib.util
import re

from stepwell._errors import Unsupported


def require_release(package: str, *, major: int, oldest_minor: int, extra: str) -> None:
    """Refuse a `package` that is missing, too old, or of a major release that was never tested.

    Another release may never call an override, and each rank would then train by itself.
    """
    remedy = f"run `pip install '{package}>={major}.{oldest_minor},<{major + 1}'`"
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"stepwell.{extra} needs the package {package!r}; {remedy}", name=package
        )
    version = importlib.import_module(package).__version__
    found_major, found_minor = map(int, re.findall(r"\d+", version)[:2])
    if found_major != major or found_minor < oldest_minor:
        raise Unsupported(
            f"stepwell.{extra} has not been tested with {package} {version}, and relies on that "
            f"package's private methods; {remedy}, or upgrade Stepwell"
        )
