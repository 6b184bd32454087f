"""Recording a run, and drawing it."""
