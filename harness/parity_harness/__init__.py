"""What runs in the worker: cases, targets, observing, judging and explaining."""
