"""GPU utilization, tested without a GPU: host syncs, operation counts and overlapped steps."""

import math
import signal
from unittest import mock

import pytest
import torch
from processes import read_outcome
from runner_support import create_options, create_overlapping_samples
from tiny import create_pairs, create_tiny_config, write_jsonl
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.kernels import device as devices
from burnish.kernels.cuda import config, tuning
from burnish.model.kernel_selection import get_row_padding
from burnish.model.load import load_meta_model
from burnish.model.placement import Placement
from burnish.model.runner_config import RunnerConfig, propose_runner_config
from burnish.objectives.sft import SFTObjective
from burnish.parallel.step_loss import StepLoss
from burnish.parallel.strategy import ParallelStrategy
from burnish.planning.inputs import DataStatistics, PlanInputs
from burnish.planning.planner import Resources, select_plan
from burnish.recipe import ModelOptions, load_recipe
from burnish.training import trainer
from burnish.training.callbacks.metrics import MetricsCallback
from burnish.training.optimizer import Optimizer
from burnish.utils.distributed import DistributedContext

META, CUDA = torch.device("meta"), torch.device("cuda")


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return operation(*args, **kwargs or {})


def run_meta_step(method, layer_count, kernels, model_type="qwen3"):
    """Return the operations after the backward pass. Reading a value on the host raises."""
    recipe = load_recipe(None, model="m", data="d", method=method)
    options = ModelOptions.from_recipe(recipe)
    model_config = create_tiny_config(model_type, num_hidden_layers=layer_count)
    model = load_meta_model(options, model_config, None)
    runner_config = RunnerConfig(is_fast=True, kernels=kernels)
    statistics = DataStatistics(50, 50, 60)
    inputs = PlanInputs(model, options, statistics, runner_config, torch.bfloat16, CUDA, 0)
    plan = select_plan(inputs, Resources(1, 1, math.inf))
    placement = Placement(torch.bfloat16, META, row_padding=get_row_padding(options, kernels))
    runner = runner_config.build_runner(model, placement)
    strategy = ParallelStrategy(runner, plan, DistributedContext())
    optimizer = Optimizer(strategy, recipe)
    samples = create_overlapping_samples([(0, 50, 9), *[(30, 20, 9)] * 4], 0)
    step_loss = StepLoss(SFTObjective(), torch.ones((), device=META))
    losses = strategy.accumulate_gradients(samples, step_loss)
    # The fused optimizer rejects the meta device by name, but has a meta kernel.
    with (
        OperationRecorder() as recorder,
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
    ):
        grad_norm = optimizer.apply_update(1e-3, losses.sum(), 1.0)
        runner.refresh_weights()
    with pytest.raises(RuntimeError, match="meta"):
        grad_norm.item()
    return recorder.operations


@pytest.mark.parametrize("method", ["lora", "full"])
def test_grouped_experts_have_no_host_sync(method):
    assert run_meta_step(method, 2, config.KernelConfig(frozenset({"grouped_matmul"})), "gpt_oss")
    with pytest.raises(NotImplementedError, match=r"(?i)meta"):
        run_meta_step(method, 2, config.KernelConfig(), "gpt_oss")


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    "kernel_names", [frozenset(), config.TRITON_KERNELS | {"gradient_accumulation"}]
)
def test_step_has_no_host_sync(monkeypatch, method, kernel_names):
    if torch.__version__ < "2.13":  # Its meta kernel of addmm takes no out_dtype.
        kernel_names -= {"gradient_accumulation"}
    if kernel_names:
        monkeypatch.setattr(pytest.importorskip("triton").JITFunction, "run", lambda *_, **__: None)
    kernels = config.KernelConfig(kernel_names)
    shallow_operations = run_meta_step(method, 2, kernels)
    deep_operations = run_meta_step(method, 6, kernels)
    assert torch.ops.aten._fused_adamw_.default in deep_operations
    if method == "lora":  # The update and the refresh do not grow with the number of adapters.
        assert shallow_operations == deep_operations


@pytest.mark.parametrize(
    ("capability", "has_triton", "dtype", "excluded"),
    [
        ((9, 0), True, torch.bfloat16, set()),
        ((7, 5), True, torch.float16, {"tree_attention", "flash_attention", "cuda_graphs"}),
        ((8, 9), True, torch.float32, {"tree_attention", "flash_attention", "cuda_graphs"}),
        ((8, 9), False, torch.bfloat16, config.TRITON_KERNELS | {"cuda_graphs"}),
    ],
)
def test_kernel_selection_depends_on_device(monkeypatch, capability, has_triton, dtype, excluded):
    model = load_meta_model(create_options(), create_tiny_config("qwen3"), None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(config, "find_spec", lambda _: has_triton)
    runner_config = propose_runner_config(model, create_options(), 1e6, dtype, CUDA)
    unused = {"delta_rule", "grouped_matmul"}
    assert runner_config.kernels.names == config.ALL_KERNELS - unused - excluded


@pytest.mark.parametrize(
    ("settings", "uses_graphs"),
    [({}, True), ({"devices": 2}, False), ({"memory": "2.5GB", "max_length": 2048}, False)],
)
def test_cuda_graphs_require_single_gpu_and_free_memory(settings, uses_graphs, capsys):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    defaults = {"model": "llama", "scratch": True, "model_config": shape, "memory": "24GB"}
    burnish.plan(**defaults | {"device": "cuda", "max_length": 256} | settings)
    summary = capsys.readouterr().out
    assert "tree_attention" in summary
    assert ("cuda_graphs" in summary) == uses_graphs


def test_unknown_disabled_kernel_is_rejected(base_model, monkeypatch):
    monkeypatch.setenv("BURNISH_DISABLE_KERNELS", "ROTARY, cuda_graph")
    with pytest.raises(burnish.UserError, match=r"'cuda_graph'\. Did you mean 'cuda_graphs'"):
        burnish.train(model=base_model, data=create_pairs(4), dry_run=True)


def test_tuning_cache_tolerates_corrupt_file_and_unwritable_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    results = iter(range(10))
    assert [tuning.load_or_measure(key, results.__next__) for key in "aba"] == [0, 1, 0]
    for path in tmp_path.glob("burnish/*.json"):
        path.write_text("{")
    assert [tuning.load_or_measure("a", results.__next__) for _ in range(2)] == [2, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # A file, so no directory can be created.
    assert [tuning.load_or_measure("a", results.__next__) for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("precision", ["highest", "high", "medium", "tf32"])
def test_tf32_is_disabled_and_restored_in_both_apis(precision):
    """The caller may have set `precision` through either of torch's two APIs."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    with devices.disable_tf32():  # Undoes this test's settings.
        if precision == "tf32":
            cuda.fp32_precision = precision
        else:
            torch.set_float32_matmul_precision(precision)
        previous = cuda.fp32_precision, cpu.fp32_precision
        with devices.configure_process(META, 0):
            assert (cuda.allow_tf32, cuda.fp32_precision) == (False, "ieee")
            assert torch.get_float32_matmul_precision() == "highest"
        assert (cuda.fp32_precision, cpu.fp32_precision) == previous
        assert torch.get_float32_matmul_precision() == precision.replace("tf32", "high")
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def settings(base_model):
    data_path = write_jsonl("rows.jsonl", create_pairs(30))
    evaluation = {"eval_data": create_pairs(4, seed=1), "eval_every": 3}
    options = {"lora": {"dropout": 0.2}, "stream": True, "shuffle_buffer": 8, "precision": "fp32"}
    return {"model": base_model, "data": data_path, "batch": 4, "epochs": 2} | evaluation | options


@pytest.mark.parametrize("interrupted_step", [8, 15])
def test_overlapped_steps_match_sequential_steps(settings, monkeypatch, interrupted_step):
    """Step 8 ends an epoch, and step 15 is the second to last."""
    settings |= {"save_every": "epoch", "keep": "all"}
    expected = burnish.train(**settings, out="sequential")
    log_step, overlaps_steps = MetricsCallback.handle_step_end, mock.Mock(return_value=True)

    def log_and_interrupt(callback, state, result):
        log_step(callback, state, result)
        if result.step == interrupted_step:
            (runner,) = overlaps_steps.call_args.args
            assert runner.buffers.gradients.any()  # The next step's backward pass has run.
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(trainer, "overlaps_steps", overlaps_steps)
    monkeypatch.setattr(MetricsCallback, "handle_step_end", log_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        burnish.train(**settings, out="overlapped")
    actual = burnish.train(**settings, out="overlapped")
    assert read_outcome("overlapped") == read_outcome("sequential")
    expected_names = {path.name for path in expected.checkpoints} | {f"step-{interrupted_step:06d}"}
    assert {path.name for path in actual.checkpoints} == expected_names


def test_overlapped_step_is_saved_before_data_error(settings, monkeypatch):
    with open(settings["data"], "a") as file:
        file.write("{broken\n" * 3)
    messages = []
    for out in ("sequential", "overlapped"):
        monkeypatch.setattr(trainer, "overlaps_steps", lambda _, out=out: out == "overlapped")
        with pytest.raises(burnish.UserError, match=r"Step \d+ is saved") as raised:
            burnish.train(**settings, out=out)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
