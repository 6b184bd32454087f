"""How each operator may be split. Importing this package fills the table."""

from oddfleet.layouts.spmd.rules import layers, shapes

__all__ = ["layers", "shapes"]
