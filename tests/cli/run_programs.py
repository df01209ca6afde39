"""Programs to put behind `offloadctl run`: `python run_programs.py NAME [ARGUMENT]`."""

import gc
import json
import multiprocessing
import os
import sys

os.chdir("/")

import torch  # noqa: E402


def _job():
    model = torch.nn.Linear(512, 512, bias=False)
    return model, torch.optim.AdamW(model.parameters())


def _train(model, optimizer, steps=2, step=None):
    for _ in range(steps):
        model(torch.ones(512)).sum().backward()
        (step or optimizer.step)()
        optimizer.zero_grad()


def unwrapped():
    from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

    with register_optimizer_step_pre_hook(lambda *_: None):
        _train(*_job())
    _train(*_job())
    print("hooks left:", len(_global_optimizer_pre_hooks))


def wrapped_by(line):
    import offloadctl

    model, optimizer = _job()
    exec(line, names := {"offloadctl": offloadctl, "model": model, "optimizer": optimizer})
    _train(model, names["optimizer"])
    print(json.dumps(names["optimizer"].policy.to_mapping()))


def compiled():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    model, optimizer = _job()
    _train(model, optimizer, 4, torch.compile(lambda: optimizer.step(), backend=backend))
    assert graphs
    print(graphs)


def _as_a_hook_does(where, steps=2):
    from offloadctl import AdaptiveOffload
    from offloadctl.integrations.launcher.enabling import _launch

    model, optimizer = _job()
    opt = AdaptiveOffload(optimizer, _launch.policy, model)
    _launch.wrapped(opt, where)
    _train(model, opt, steps)
    return opt


def lines():
    import offloadctl

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _as_a_hook_does("a dropped run")
    gc.collect()
    worker = multiprocessing.get_context("fork").Process(target=_keep, args=["a forked worker"])
    worker.start()
    worker.join()
    offloadctl.enable({})
    _keep("a closed run", 3)
    if not os.fork():
        sys.exit()
    os.wait()
    kept[0].close()
    print("offloadctl: the end", file=sys.stderr)


kept = []


def _keep(*arguments):
    kept.append(_as_a_hook_does(*arguments))


def accelerated():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*_job())
    _train(model, optimizer)
    print("state is on disk:", optimizer.optimizer.stats().bytes["nvme"] > 0, flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
