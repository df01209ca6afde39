"""Estimates whether a job fits a machine, without running it."""
