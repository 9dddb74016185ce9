"""The meaning of each PTX instruction. Importing a module registers its rules."""

from . import collective, comparison, conversion, floating, integer, transfer

__all__ = ["collective", "comparison", "conversion", "floating", "integer", "transfer"]
