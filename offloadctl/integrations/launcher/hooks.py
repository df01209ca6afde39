"""Which of our modules hooks into which framework. `offloadctl run` reads it, so it imports little."""

import os

# A framework's module, and the one of ours whose `hook(launch)` is called after its import.
HOOKS: dict[str, str] = {
    "torch": "offloadctl.integrations.launcher.first_step",
    "accelerate.accelerator": "offloadctl.integrations.accelerate",
    "transformers.modeling_utils": "offloadctl.integrations.pretrained",
    "transformers.trainer": "offloadctl.integrations.transformers",
    "deepspeed": "offloadctl.integrations.deepspeed",
    "lightning.pytorch": "offloadctl.integrations.lightning",
    "pytorch_lightning": "offloadctl.integrations.lightning",
}


def integrations() -> set[str]:
    """The modules of ours that import a framework, if a program imports them by itself."""
    package = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
    names = {name.partition(".")[0] for name in os.listdir(package)} - {"launcher"}  # noqa: PTH208
    return {f"offloadctl.integrations.{name}" for name in names if name[:1].isalpha()}
