"""Proves that a kernel cannot deadlock or race, or finds the fault. docs/checker.md says what a proof promises."""
