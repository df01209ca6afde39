# One budget for all of a job's ranks on each node. They divide it by need.
cpu:
  node_limit: 200GiB   # the sum of their resident memory
nvme:
  node_limit: 1TiB     # the sum of their swap files
