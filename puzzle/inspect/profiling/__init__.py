"""Timing the layers of a net."""
