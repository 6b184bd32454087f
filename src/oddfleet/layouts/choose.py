"""From a layout's options to the layout. Each is imported when it is used, as some need much of torch and scipy."""

from importlib import import_module

from oddfleet.layouts.protocol import Context, Layout
from oddfleet.spec.options import LayoutOptions

_CLASSES = {
    "data": "DataLayout",
    "experts": "ExpertsLayout",
    "pipeline": "PipelineLayout",
    "sharded": "ShardedLayout",
    "spmd": "SPMDLayout",
}


def make_layout(options: LayoutOptions, context: Context) -> Layout:
    module = import_module(f"oddfleet.layouts.{options.name}.layout")
    layout: Layout = getattr(module, _CLASSES[options.name])(options, context)
    return layout
