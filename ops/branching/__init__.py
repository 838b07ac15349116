"""Dispatch to one of several branches."""

from .api import Route, route, switch_linear, switch_rows

__all__ = ["Route", "route", "switch_linear", "switch_rows"]
