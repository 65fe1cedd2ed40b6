"""The release number, which setup.py reads too."""

__version__ = "0.2.0.dev0"
# Counts the releases. A run records it, and an hparam the one that brought it.
RELEASE = 2
