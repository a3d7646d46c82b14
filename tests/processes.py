"""Training in subprocesses, forked from a server that preloads imports, and fault injection."""

import gc
import multiprocessing
import os
import random
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import burnish

REPORT_ANSWER_TOKEN_COUNT = 12  # The full length takes a third of a tiny run's time.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    [
        *("burnish.training.command", "burnish.parallel.fsdp", "burnish.parallel.pipeline"),
        *("torch.distributed.checkpoint", "transformers.models.llama.modeling_llama", "processes"),
    ]
)


def _run_jobs(working_directory, environment, jobs):
    """A job holds the settings of `burnish.train`, and optionally `setup` and `expected_error`."""
    import torch

    from burnish.evaluation import report_data

    report_data._MAX_ANSWER_TOKENS = REPORT_ANSWER_TOKEN_COUNT
    os.chdir(working_directory)
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "FSDP2-wrapped module")
    for index, job in enumerate(jobs):
        gc.freeze()  # Otherwise each run's garbage collection scans all imported modules.
        store_path = Path(f"store-{os.environ.get('LAUNCH_ID')}-{index}")
        os.environ["BURNISH_STORE"] = str(store_path.resolve())
        if setup := job.pop("setup", None):
            setup()
        pattern = job.pop("expected_error", None)
        try:
            with pytest.raises(burnish.TrainingError, match=pattern) if pattern else nullcontext():
                burnish.train(**job)
        except KeyboardInterrupt as interrupt:
            os._exit(128 + interrupt.args[0])


def inject_out_of_memory():
    """Raise `MemoryError` on rank 1 only, after it has started to reduce gradients."""
    from burnish.model.fast_runner import FastRunner

    compute_logprobs = FastRunner.compute_logprobs

    def compute_and_fail(runner, samples, *arguments):
        output = compute_logprobs(runner, samples, *arguments)
        if os.environ["RANK"] == "1" and runner.model.training and len(samples) > 1:
            (-output.logprobs.sum()).backward()
            raise MemoryError
        return output

    FastRunner.compute_logprobs = compute_and_fail


class Crash(BaseException):
    """Terminates a run without a checkpoint, like SIGKILL."""


def raise_after_step(monkeypatch, step, error_type=Crash):
    from burnish.training.callbacks.metrics import MetricsCallback

    log_step = MetricsCallback.handle_step_end

    def log_and_raise(callback, state, result):
        log_step(callback, state, result)
        if result.step == step:
            monkeypatch.setattr(MetricsCallback, "handle_step_end", log_step)
            raise error_type

    monkeypatch.setattr(MetricsCallback, "handle_step_end", log_and_raise)
    return pytest.raises(error_type)


def get_saved_steps(run_directory):
    return [int(path.name.removeprefix("step-")) for path in burnish.Run(run_directory).checkpoints]


def record_collectives(path="collectives.txt"):
    """Write the name and dtype of each collective in the main rank's steps 2 and 3 to `path`."""
    from torch import distributed
    from torch.utils._python_dispatch import TorchDispatchMode

    from burnish.training.callbacks.metrics import MetricsCallback

    log_step, all_gather_object = MetricsCallback.handle_step_end, distributed.all_gather_object
    calls = []

    class CollectiveRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                calls.append(f"{operation.__name__} {getattr(args[0], 'dtype', '')}")
            return operation(*args, **kwargs or {})

    def record_gather(*arguments):
        calls.append("all_gather_object")
        return all_gather_object(*arguments)

    def log_and_record(callback, state, result):
        log_step(callback, state, result)
        if result.step == 1:
            distributed.all_gather_object = record_gather
            recorder.__enter__()
        elif result.step == 3:
            recorder.__exit__(None, None, None)
            distributed.all_gather_object = all_gather_object
            MetricsCallback.handle_step_end = log_step
            Path(path).write_text("\n".join(calls))

    recorder = CollectiveRecorder()
    MetricsCallback.handle_step_end = log_and_record


def start_training(*jobs, **environment):
    process = FORKSERVER.Process(target=_run_jobs, args=(os.getcwd(), environment, jobs))
    process.start()
    return process


def train_on_ranks(world_size, *jobs, **environment):
    """Run `jobs` sequentially, each on `world_size` CPU processes."""
    variables = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    variables |= {"LAUNCH_ID": str(time.time_ns()), "GLOO_SOCKET_IFNAME": "lo"} | environment
    jobs = [job | {"device": "cpu"} for job in jobs]
    workers = [start_training(*jobs, RANK=str(rank), **variables) for rank in range(world_size)]
    try:
        for worker in workers:
            worker.join(200)
            assert worker.exitcode == 0
    finally:
        for worker in workers:
            worker.kill()


def count_logged_lines(run_directory):
    path = Path(run_directory, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} seconds."
        time.sleep(0.001)


def train_with_kills(settings, kill_count, seed):
    """Kill a run `kill_count` times, then finish it. Returns the number of interrupted saves."""
    generator, run_directory = random.Random(seed), Path(settings["out"])
    partial_checkpoint, interrupted_save_count = run_directory / ".checkpoint.partial", 0

    def has_logged_or_exited():
        return count_logged_lines(run_directory) > line_count or not process.is_alive()

    def is_saving_or_exited():
        return partial_checkpoint.exists() or not process.is_alive()

    for _ in range(kill_count):
        process, line_count = start_training(settings), count_logged_lines(run_directory)
        phase = generator.choice(["start", "step", "step", "save", "save"])
        if phase != "start":
            wait_until(has_logged_or_exited)
        if phase == "save":
            wait_until(is_saving_or_exited)
        time.sleep(generator.random() * {"start": 1.5, "step": 0.25, "save": 0.02}[phase])
        assert process.is_alive(), f"The run has too few steps for kill_count={kill_count}."
        process.kill()
        process.join()
        if partial_checkpoint.exists():
            interrupted_save_count += 1
    process = start_training(settings)
    process.join()
    assert process.exitcode == 0
    return interrupted_save_count


def read_outcome(run_directory):
    """Return a run's metrics, without `seconds` and `memory_gb`, and its exported weights."""
    run = burnish.Run(run_directory)
    metrics = [
        {key: value for key, value in record.items() if key not in ("seconds", "memory_gb")}
        for record in run.metrics
    ]
    weights = load_file(run.model / "model.safetensors")
    return metrics, {name: weight.float().tolist() for name, weight in weights.items()}


def assert_runs_close(actual_directory, expected_directory, tolerance=2e-5, **options):
    actual_metrics, actual_weights = read_outcome(actual_directory)
    expected_metrics, expected_weights = read_outcome(expected_directory)
    approximate_metrics = [
        pytest.approx(record, rel=tolerance, **options) for record in expected_metrics
    ]
    assert actual_metrics == approximate_metrics, actual_directory
    for name, weight in expected_weights.items():
        np.testing.assert_allclose(
            actual_weights[name], weight, atol=5 * tolerance, err_msg=f"{actual_directory} {name}"
        )
