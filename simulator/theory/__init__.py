"""Formulas, bounds and published figures, and the tests of the counts against them."""
