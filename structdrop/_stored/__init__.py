"""Opens what earlier releases stored. Importing this package is all that it takes."""

from . import attached, first_operator, layers  # noqa: F401
