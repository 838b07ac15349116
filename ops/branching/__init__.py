"""Dispatch to one of several branches."""

from .api import Route, route, switch_linear, switch_rows
from .api_switch import switch

__all__ = ["Route", "route", "switch", "switch_linear", "switch_rows"]
