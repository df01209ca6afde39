"""The `offloadctl` command. torch and matplotlib are imported only inside the functions that need them."""
