"""Counts and forecasts the bytes on each device."""
