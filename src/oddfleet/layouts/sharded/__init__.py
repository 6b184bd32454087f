"""The `sharded` layout: storage follows memory, and rows follow speed."""
