"""What `offloadctl run` and `enable` do: wrap the optimizers of a program that is not edited."""
