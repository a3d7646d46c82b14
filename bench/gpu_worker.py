"""Run a `burnish train` command for gpu.py, and profile its last steps.

Usage: python gpu_worker.py STEP_COUNT train FLAGS. Writes profile.txt, and saves no model.
"""

import os
import sys
from pathlib import Path

from burnish.utils.environment import set_default_variables

set_default_variables()  # Must precede the torch import, as in the CLI.

import torch
from torch.profiler import ProfilerActivity, profile

import burnish.cli
import burnish.training.command  # Imported before the wait on stdin, so it is not timed.
from burnish.training.trainer import Trainer

PROFILED_STEP_COUNT = 3


def format_profile(profiler):
    kernels = [event for event in profiler.key_averages() if event.self_device_time_total]
    kernels.sort(key=lambda kernel: kernel.self_device_time_total, reverse=True)
    total_time = sum(kernel.self_device_time_total for kernel in kernels)
    launch_count = sum(kernel.count for kernel in kernels)
    lines = [
        f"A step: {total_time / PROFILED_STEP_COUNT / 1000:.1f} ms "
        f"in {launch_count / PROFILED_STEP_COUNT:,.0f} kernels"
    ]
    lines += [
        f"{kernel.self_device_time_total / total_time:5.1%} "
        f"{kernel.count / PROFILED_STEP_COUNT:5.0f} x "
        f"{kernel.self_device_time_total / kernel.count:7.1f} us  {kernel.key[:100]}"
        for kernel in kernels
    ]
    return "\n".join(lines)


def install_profiler(step_count):
    """Profile the last of `step_count` steps."""
    original_launch = Trainer._launch_step
    profiler = profile(activities=[ProfilerActivity.CUDA])

    def launch_and_profile(trainer, step, batch):
        original_launch(trainer, step, batch)
        if step == step_count - PROFILED_STEP_COUNT:
            torch.cuda.synchronize()
            profiler.start()
        elif step == step_count:
            torch.cuda.synchronize()
            profiler.stop()
            Path("profile.txt").write_text(format_profile(profiler))
            sys.stdout.flush()
            os._exit(0)

    Trainer._launch_step = launch_and_profile


if __name__ == "__main__":
    install_profiler(int(sys.argv.pop(1)))
    sys.stdin.readline()
    sys.exit(burnish.cli.main())
