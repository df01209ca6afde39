"""Divides an optimizer's step into work items, and runs them."""
