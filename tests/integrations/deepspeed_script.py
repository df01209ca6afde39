"""A Trainer script that knows nothing of offloadctl, under ZeRO-3 with its offloading switched off."""

import sys

import deepspeed

from tests.children import cap_data
from tests.integrations import stock_script


def train(model, output, extra_bytes):
    none = {"device": "none", "pin_memory": True}
    zero = {"stage": 3, "offload_optimizer": none, "offload_param": dict(none), "reduce_bucket_size": "auto"}
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
    config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    if extra_bytes:
        cap_data(extra_bytes)
    settings = dict(bf16=True, max_steps=2, gradient_accumulation_steps=1, save_strategy="no")
    return stock_script.run(model=model, output=output, deepspeed=config, **settings)[0]


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # For inference, and slow to compile.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    outcome = train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    if deepspeed.comm.get_rank() == 0:
        print("outcome:", outcome)
