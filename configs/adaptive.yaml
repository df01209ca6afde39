# Every key at its default: the same as passing no policy. It works on any machine.
# Copy it and keep the lines you change. The reference is docs/policy.md.

# Move only what does not fit, and bring it back when there is room.
# Or fix the split: {gpu: 5%, cpu: 55%, nvme: 40%}.
placement: adaptive

# What may move: any of optimizer, gradients, parameters and activations, or none.
# auto is optimizer state alone, or all four when the wrapper is given model=.
offload: auto

# limit:   a ceiling on all that the process uses of the tier, such as 24GiB or 80%.
#          auto is what the machine, container or job allows.
# node_limit: the same for all of a job's ranks on one node together.
# reserve: headroom kept free at the forecast peak, as a size or a share of the limit.
gpu:
  limit: auto     # for each device
  reserve: auto   # 10%
cpu:
  limit: auto     # resident memory
  node_limit: auto
  reserve: auto   # 10%
nvme:             # `nvme: off` never touches a disk
  path: auto      # a folder or a list of them; auto is $OFFLOADCTL_NVME_PATH, or else a local disk
  limit: auto     # swap bytes over all folders
  node_limit: auto
  reserve: auto   # room for one checkpoint
  engine: auto    # or io_uring, threads, aiofiles

# These two change the arithmetic. Nothing above does.
master_weights: false   # true: fp32 masters and state for 16-bit parameters
update_on: compute      # cpu: run every update on the CPU

# A JSON Lines file that gets a record every step.
log: none
