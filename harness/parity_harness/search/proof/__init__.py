"""`--prove`: the tracer turns each side into formulas, the decider compares them, the printer shows a difference."""
