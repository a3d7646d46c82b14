"""Training on N ranks equals training on one, with every parallelism strategy and launcher."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from processes import (
    assert_runs_close,
    count_logged_lines,
    inject_out_of_memory,
    record_collectives,
    train_on_ranks,
    wait_until,
)
from tiny import (
    COMPOSED_FAMILIES,
    EXACT_SETTINGS,
    FAST_FAMILIES,
    create_chat,
    create_pairs,
    write_jsonl,
)

import burnish
from burnish import UserError, recipe
from burnish.parallel.rendezvous import apply_launcher_settings
from burnish.run.checkpoint import Checkpoint

STRATEGIES = ["ddp", "fsdp", "pipeline"]


@pytest.fixture(scope="module")
def jobs(make_model):
    """Settings by name. The last step has one sample, so all ranks but one have no samples."""
    tied_model = make_model(num_hidden_layers=3, attention_bias=False)
    gpt2_model = make_model("gpt2", num_hidden_layers=3)
    neox_model = make_model("gpt_neox", num_hidden_layers=3)
    rows = [*create_pairs(10), {"prompt": "cat " * 60, "completion": " mat" * 30, "weight": 0.3}]
    shared_prefix = "the cat " * 70
    chats = [create_chat(shared_prefix + row["prompt"], row["completion"]) for row in rows]
    defaults = EXACT_SETTINGS | {
        "data": rows,
        "batch": 5,
        "eval_data": create_pairs(4, seed=1),
        "eval_every": 2,
        "lr": 0.002,
        "clip": 0.5,
        "device": "cpu",
        "compile": False,
    }
    streaming = {"stream": True, "shuffle_buffer": 4, "shuffle": True}
    sgd = {"optimizer": "sgd", "lr": 0.1}
    overrides = {
        "full": {"model": tied_model, "method": "full", "weight_decay": 0.1, **streaming},
        "sgd": {"model": gpt2_model, "method": "full", **sgd},
        "lora": {"model": tied_model, "data": chats, "eval_data": chats[:2], "quantize": "nf4"},
        "dora": {"model": neox_model, "method": "dora", "quantize": "int8", **sgd},
    }
    return {name: defaults | settings for name, settings in overrides.items()}


@pytest.mark.parametrize(("world_size", "names"), [(2, ["full", "sgd", "dora"]), (3, ["lora"])])
def test_each_strategy_matches_single_process(jobs, world_size, names):
    cases = [(name, strategy) for name in names for strategy in STRATEGIES]
    # Under accelerate's FSDP defaults, transformers would load zeros on all ranks but rank 0.
    environment = dict.fromkeys(["ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"], "true")
    parallel_jobs = [
        jobs[name] | {"parallel": strategy, "out": f"{name}-{strategy}"} for name, strategy in cases
    ]
    train_on_ranks(world_size, *parallel_jobs, **environment)
    for name in names:
        burnish.train(**jobs[name], out=name)
    for name, strategy in cases:
        assert_runs_close(f"{name}-{strategy}", name)


def test_composed_families_match_single_process(jobs, make_model, capfd):
    lora = {"method": "lora", "data": jobs["lora"]["data"]}
    cases = {"gemma4_text": [{}], "olmo3": [{}], "qwen3_next": [lora | {"quantize": "nf4"}]}
    if os.environ.get("ALL_FAMILIES"):
        cases = dict.fromkeys(
            FAST_FAMILIES | COMPOSED_FAMILIES, ({}, lora, lora | {"quantize": "nf4"})
        )
    family_jobs = {
        f"{model_type}-{index}": jobs["sgd"] | settings | {"model": make_model(model_type)}
        for model_type, variants in cases.items()
        for index, settings in enumerate(variants)
    }
    for name, job in family_jobs.items():
        train_on_ranks(2, *(job | {"parallel": x, "out": f"{name}-{x}"} for x in STRATEGIES))
        expected_directory = burnish.train(**job, out=name).path
        for strategy in STRATEGIES:
            assert_runs_close(f"{name}-{strategy}", expected_directory)
    assert "Hugging Face forward pass" not in capfd.readouterr().out


def test_hf_runner_muon_and_bf16_match_single_process(jobs, make_model):
    hf_job = jobs["sgd"] | {"model": make_model("qwen2_moe")}
    muon_job = jobs["full"] | {"optimizer": "muon"}
    bf16_job = jobs["sgd"] | {"precision": "bf16"}
    cases = [(hf_job, "ddp", 2e-5), (hf_job, "fsdp", 2e-5), (muon_job, "pipeline", 1e-3)]
    cases += [(bf16_job, strategy, 0.02) for strategy in STRATEGIES]
    parallel_jobs = [
        job | {"parallel": strategy, "out": str(index)}
        for index, (job, strategy, _) in enumerate(cases)
    ]
    train_on_ranks(2, *parallel_jobs)
    for index, (job, _, tolerance) in enumerate(cases):
        assert_runs_close(str(index), burnish.train(**job).path, tolerance)
    with pytest.raises(UserError, match="pipeline needs the fast path"):
        burnish.train(**hf_job, parallel="pipeline", devices=2, dry_run=True, out="new")


def test_ddp_retries_step_after_out_of_memory_on_one_rank(jobs):
    train_on_ranks(
        2, jobs["sgd"] | {"parallel": "ddp", "out": "retried", "setup": inject_out_of_memory}
    )
    assert_runs_close("retried", burnish.train(**jobs["sgd"]).path)
    assert Checkpoint(burnish.Run("retried").checkpoints[-1]).state["cut"]["tokens"] < 32


def test_steps_gather_no_objects_and_fsdp_gathers_layers_in_bf16(jobs):
    settings = jobs["full"] | {"precision": "bf16", "eval_every": None}
    parallel_jobs = [
        settings
        | {"parallel": name, "out": name, "setup": partial(record_collectives, f"{name}.txt")}
        for name in STRATEGIES
    ]
    train_on_ranks(2, *parallel_jobs)
    calls = {name: Path(f"{name}.txt").read_text().splitlines() for name in STRATEGIES}
    for strategy in STRATEGIES:
        assert calls[strategy] and "all_gather_object" not in calls[strategy], strategy
    gathers = [call for call in calls["fsdp"] if "allgather" in call]
    bf16_count = sum("bfloat16" in call for call in gathers)
    fp32_count = sum("float32" in call for call in gathers)
    # Three layers are gathered for both passes, and the embedding and the head once, in fp32.
    assert bf16_count == 6 * fp32_count > 0
    assert all("float32" in call for call in calls["fsdp"] if "reduce_scatter" in call)


def test_checkpoint_resumes_with_any_strategy_and_world_size(jobs):
    settings = jobs["full"] | {"eval_every": 1, "out": "resumed"}

    def create_one_step_jobs(strategies, first_step):
        return [
            settings | {"parallel": strategy, "steps": step}
            for step, strategy in enumerate(strategies, first_step)
        ]

    burnish.train(**settings, steps=1)
    train_on_ranks(3, *create_one_step_jobs(STRATEGIES, 2))
    train_on_ranks(4, settings | {"parallel": "pipeline", "stages": 2, "steps": 6})  # 2 replicas.
    train_on_ranks(2, *create_one_step_jobs(["fsdp", "ddp", "fsdp"], 7))
    burnish.train(**settings, steps=10)
    expected_run = burnish.train(**settings | {"out": "uninterrupted"}, steps=10)
    assert_runs_close("resumed", expected_run.path)


def create_train_arguments(model, *flags):
    data_path = write_jsonl("data.jsonl", create_pairs(20))
    arguments = ["-m", "burnish", "train", "--model", model, "--data", data_path, "--device", "cpu"]
    arguments += ["--precision", "fp32", "--schedule", "constant", "--warmup", "0", "--batch", "4"]
    return [*arguments, "--save-every", "2", "--no-compile", *flags]


def list_workers(launcher):
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    return [process for process in descendants if "RANK" in process.environ()]


def test_killed_worker_terminates_job_and_rerun_resumes(base_model):
    arguments = create_train_arguments(base_model, "--devices", "2", "--out", "run")
    command = [sys.executable, *arguments]
    with subprocess.Popen([*command, "--endless"], stderr=subprocess.PIPE, text=True) as launcher:
        wait_until(lambda: count_logged_lines("run") > 5)
        workers = sorted(list_workers(launcher), key=lambda worker: worker.environ()["RANK"])
        main_worker, killed_worker = workers
        killed_worker.kill()
        _, stderr = launcher.communicate(timeout=20)
    assert (launcher.returncode, main_worker.is_running()) == (1, False)
    assert "Process 1 was ended by SIGKILL" in stderr
    assert "Traceback" not in stderr

    command += ["--steps", str(count_logged_lines("run") + 3)]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert stdout.count("Resuming") == stdout.count("ddp on 2 processes") == 1
    assert_runs_close("run", burnish.train("run/recipe.yaml", devices=1, out="single").path)


@pytest.mark.skipif(
    not (os.environ.get("HOSTS") and shutil.which("ip")), reason="needs HOSTS=1, as root"
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_hosts_finish_after_worker_is_killed(base_model, strategy):
    """Each host is a network namespace."""
    hosts, agents = [f"burnish-{os.getpid()}-{index}" for index in range(2)], []

    def run_ip(*arguments):
        subprocess.run(["ip", *" ".join(arguments).split()], check=True)

    try:
        for host in hosts:
            run_ip("netns add", host)
        run_ip("link add veth0 netns", hosts[0], "type veth peer name veth0 netns", hosts[1])
        for node_rank, host in enumerate(hosts):
            run_ip("-n", host, f"addr add 10.77.0.{node_rank + 1}/24 dev veth0")
            run_ip("-n", host, "link set veth0 up")
            run_ip("-n", host, "link set lo up")
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes", "2", "--node-rank", str(node_rank), "--max-restarts", "3"]
            command += ["--master-addr", "10.77.0.1", "--master-port", "29500"]
            command += create_train_arguments(base_model, "--steps", "60", "--parallel", strategy)
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "veth0"}
            agents.append(subprocess.Popen([*command, "--out", "run"], env=environment))
        wait_until(lambda: count_logged_lines("run") > 8, timeout_seconds=240)
        list_workers(agents[STRATEGIES.index(strategy) % 2])[0].kill()
        time.sleep(1)
        assert count_logged_lines("run") < 60
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGTERM)
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host])
    expected_run = burnish.train("run/recipe.yaml", devices=1, parallel="auto", out="single")
    assert_runs_close("run", expected_run.path, 1e-4)


def test_accelerate_launch_sets_devices_and_precision(base_model):
    """accelerate's MULTI_GPU launcher is torchrun, which also works on a CPU."""
    config = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\n"
    Path("config.yaml").write_text(config + "mixed_precision: 'no'\nmain_process_port: 0\n")
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "config.yaml"]
    arguments = create_train_arguments(base_model, "--out", "run")
    command += [argument for argument in arguments if argument not in ("--precision", "fp32")]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200)
    run = burnish.Run("run")
    assert (run.recipe.devices, run.recipe.precision) == (2, "fp32")
    assert run.finished


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        ({}, {"precision": "bf16"}, "precision: bf16, but the launcher is set to fp16"),
        (
            {"RANK": "0", "WORLD_SIZE": "4"},
            {"devices": 2},
            "devices: 2, but the launcher is set to 4",
        ),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "DeepSpeed"),
        ({"MASTER_ADDR": "127.0.0.1"}, {}, "Add --devices N"),
    ],
)
def test_conflicting_launcher_settings_are_rejected(monkeypatch, environment, settings, message):
    for name, value in ({"ACCELERATE_MIXED_PRECISION": "fp16"} | environment).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        apply_launcher_settings(recipe.load_recipe(None, model="m", data="d", **settings))


@pytest.mark.parametrize(
    ("memory", "expected_strategy"), [("200GB", "ddp on 8"), ("80GB", "fsdp in 8 shards")]
)
def test_auto_selects_fastest_strategy_within_memory_limit(capsys, memory, expected_strategy):
    settings = {"model": "llama", "scratch": True, "data": "none", "optimizer": "adamw"}
    peak_bytes = burnish.plan(**settings, batch=64, device="cuda", devices=8, memory=memory)
    assert peak_bytes < recipe.parse_byte_size(memory)
    assert expected_strategy in capsys.readouterr().out
