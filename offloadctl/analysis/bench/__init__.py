"""The work behind `offloadctl bench`. Only its child processes import torch."""
