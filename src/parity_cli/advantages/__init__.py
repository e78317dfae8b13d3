"""Audits stored advantages: each task whitened alone, each task's file pure, and a concatenation complete."""
