"""The `pipeline` layout: the captured loss is cut into stages, through which microbatches flow."""
