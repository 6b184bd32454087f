"""Built-in models and tasks, and the job that trains them."""
