"""From a layout's options to the layout."""

from oddfleet.comm.group import Group
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.protocol import Layout
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.options import Auto, Data, Options

_LAYOUTS = {Auto.name: DataLayout, Data.name: DataLayout}


def make_layout(options: Options, group: Group, objective: Objective, limit: RowLimit) -> Layout:
    return _LAYOUTS[options.name](group, objective, limit)
