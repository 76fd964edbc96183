"""Shrinkage for tables of units. Only `api` and `results` may be imported without pandas."""
