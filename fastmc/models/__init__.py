"""Thin models over `fastmc.nn`."""
