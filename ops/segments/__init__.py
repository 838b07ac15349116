"""Reductions over consecutive runs of rows."""
