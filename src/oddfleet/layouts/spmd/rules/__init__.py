"""How each operator may be split. Importing this package fills the table."""

from oddfleet.layouts.spmd.rules import along, elementwise, layers, losses, products, views

__all__ = ["along", "elementwise", "layers", "losses", "products", "views"]
