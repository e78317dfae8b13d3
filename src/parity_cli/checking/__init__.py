"""From settings to a request for the worker, and from its result to a report."""
