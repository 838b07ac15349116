"""Sorts entries by branch or by segment."""
