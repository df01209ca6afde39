"""Decides what goes where, and when."""
