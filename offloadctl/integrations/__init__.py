"""One module for each framework, and the only code that imports it."""
