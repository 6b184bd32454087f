"""Elastic runs on a Ray cluster. Ray places and watches one actor a node, which starts that node's ranks."""
