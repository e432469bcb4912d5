"""A file for each library whose models `attach` knows. Each holds a subclass of `base.Library`.

The files are found by themselves. They know classes by name, so that no library is imported.
"""

import pkgutil
from importlib import import_module

from ..introspection import cache
from .base import Library

for _file in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_file.name}")


def all_libraries() -> list[Library]:
    return [kind() for kind in Library.__subclasses__()]


@cache
def library_of(kind: type) -> Library:
    """That of the class, or of its nearest base that has one. A user's own classes come to torch's."""
    by_package = {library.package: library for library in all_libraries()}
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return by_package[next((name for name in packages if name in by_package and name != "torch"), "torch")]
