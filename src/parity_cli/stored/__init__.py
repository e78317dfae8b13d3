"""The files that users keep: recordings and counterexamples. docs/formats.md describes both."""
