"""What `oddfleet train` can train: a model, its data and its loss, as one `Task`."""
