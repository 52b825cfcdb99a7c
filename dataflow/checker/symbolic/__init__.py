"""Proofs for every value of the data, by abstract interpretation of all threads together. Start with `exploration`."""
