"""Streams yield each row once, resume exactly, and recover from network errors."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import get_saved_steps, read_outcome, train_on_ranks
from test_sampler import create_numbered_rows, get_row_numbers, list_steps, prepare_rows
from tiny import EXACT_SETTINGS, WORDS, create_pairs, write_jsonl

import burnish
from burnish import TrainingError, UserError
from burnish.data.process_pool import ProcessPool
from burnish.data.readers import iterable_dataset
from burnish.data.sampler import BatchSampler
from burnish.run import digests


@pytest.fixture(autouse=True)
def _skip_backoff(monkeypatch):
    monkeypatch.setattr(iterable_dataset, "RETRY_DELAYS_SECONDS", (0, 0))


def resume_steps(dataset, step_count):
    """Return `step_count` steps, the sampler state after a JSON round trip, and later steps."""
    sampler = BatchSampler(dataset.recipe, dataset.loaders)
    first_steps = [sampler.draw_batch() for _ in range(step_count)]
    state = json.loads(json.dumps(sampler.get_state()))
    for loader in dataset.loaders:
        loader._prefetch.result()
        loader._open_readers.clear()  # As in a new process.
    resumed_sampler = BatchSampler(dataset.recipe, dataset.loaders, state)
    return first_steps, state, [*dataset.iterate_batches(resumed_sampler, step_count)]


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_iterable_dataset_yields_each_row_once(base_model, monkeypatch, is_shuffled):
    monkeypatch.setattr(iterable_dataset, "_STATE_INTERVAL_ROWS", 20)
    reads = []
    hf_dataset = datasets.Dataset.from_list(create_numbered_rows(0, 300)).to_iterable_dataset(3)
    if is_shuffled:
        hf_dataset = hf_dataset.shuffle(seed=0, buffer_size=40)
    hf_dataset = hf_dataset.map(lambda row: reads.append(1) or row)
    dataset = prepare_rows(base_model, hf_dataset, stream=True, shuffle_buffer=30, batch=10)
    expected = list_steps(dataset)
    assert sorted(number for step in expected for number in step) == [*range(300)]
    assert len(reads) < 300 + 50  # The first rows are also read to detect the format.
    first_steps, state, later_steps = resume_steps(dataset, 17)
    assert get_row_numbers(first_steps + later_steps) == expected
    assert ("example_idx" in str(state)) != is_shuffled  # Shuffled state is inexact, so unused.


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 15), st.booleans())
def test_streamed_text_resumes_without_storing_tokens(
    base_model, seed, buffer_size, step_count, is_joined
):
    generator = random.Random(seed)
    texts = (generator.choices(WORDS.split(), k=generator.randint(1, 30)) for _ in range(40))
    path = write_jsonl(
        "text.jsonl", [{"text": " ".join(words)} for words in [WORDS.split(), *texts]]
    )
    settings = {"max_length": 24, "join": is_joined, "batch": 1, "shuffle": False}

    def get_token_ids(steps):
        return [
            store[index].sequences[0].token_ids.tolist() for step in steps for store, index in step
        ]

    in_memory_dataset = prepare_rows(base_model, path, **settings)
    dataset = prepare_rows(base_model, path, stream=True, shuffle_buffer=buffer_size, **settings)
    first_steps, state, later_steps = resume_steps(dataset, step_count)
    expected = get_token_ids(
        in_memory_dataset.iterate_batches(
            BatchSampler(in_memory_dataset.recipe, in_memory_dataset.loaders)
        )
    )
    assert get_token_ids(first_steps + later_steps) == expected
    pending_tokens = (state[2][0][1] or [None, []])[1]
    assert pending_tokens == [] or pending_tokens.keys() == {"mark", "row_count", "token_count"}


def generate_rows(failing_rank):
    """Raise at row 20 on `failing_rank` if the file `outage` is nonempty, and remove one byte."""
    outage_file = Path("outage")
    for index, row in enumerate(create_pairs(40)):
        if index == 20 and os.environ.get("RANK") == failing_rank and outage_file.read_text():
            outage_file.write_text(outage_file.read_text()[1:])
            raise ConnectionError("reset by peer")
        yield row


def create_stream_settings(model, failing_rank=None):
    dataset = datasets.IterableDataset.from_generator(
        generate_rows, gen_kwargs={"failing_rank": failing_rank}
    )
    return EXACT_SETTINGS | {
        "model": model,
        "data": dataset,
        "stream": True,
        "shuffle_buffer": 8,
        "batch": 4,
    }


def test_connection_error_is_retried_then_saves_checkpoint(base_model, monkeypatch):
    delays = [0] * len(iterable_dataset.RETRY_DELAYS_SECONDS)
    monkeypatch.setattr(iterable_dataset, "RETRY_DELAYS_SECONDS", delays)
    settings = create_stream_settings(base_model)
    Path("outage").write_text("xx")
    burnish.train(**settings, out="retried")
    Path("outage").write_text("xxx")
    with pytest.raises(TrainingError, match=r"ConnectionError: reset by peer\. Step 3 is saved"):
        burnish.train(**settings, out="stopped")
    assert get_saved_steps("stopped") == [3]
    burnish.train(**settings, out="stopped")
    assert (
        read_outcome("stopped")
        == read_outcome("retried")
        == read_outcome(burnish.train(**settings).path)
    )


def disable_retries():
    iterable_dataset.RETRY_DELAYS_SECONDS = ()


def test_connection_error_on_one_rank_saves_checkpoint(base_model):
    Path("outage").write_text("x")
    settings = create_stream_settings(base_model, "1") | {"setup": disable_retries, "out": "run"}
    train_on_ranks(2, settings | {"expected_error": "reset by peer. Step 3 is saved"})
    assert get_saved_steps("run") == [3]


def test_streams_with_random_row_function_are_reproducible(base_model):
    code = "import random, time\ndef f(row):\n    time.sleep(1e-4)\n"
    Path("rows.py").write_text(code + "    return {'input_ids': [random.randrange(500), 1]}")
    sources = [{"rows": create_numbered_rows(0, 200), "weight": 1}] * 2
    settings = {
        "function": "rows.py:f",
        "shuffle_buffer": 20,
        "batch": 40,
        "steps": 9,
        "shuffle": False,
    }
    expected = list_steps(prepare_rows(base_model, sources, **settings))
    assert list_steps(prepare_rows(base_model, sources, stream=True, **settings)) == expected


@pytest.mark.parametrize("max_hashed_bytes", [2**32, 0])
def test_same_size_edit_of_streamed_file_is_rejected(base_model, monkeypatch, max_hashed_bytes):
    monkeypatch.setattr(digests, "_MAX_HASHED_STREAM_BYTES", max_hashed_bytes)
    path = Path(write_jsonl("rows.jsonl", [row | {"id": "x" * 20_000} for row in create_pairs(64)]))
    settings = {
        "model": base_model,
        "data": path,
        "stream": True,
        "shuffle_buffer": 4,
        "out": "run",
    }
    burnish.train(**settings, steps=1, merge=False)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 + 10_000] = ord("y")  # Between two sampled blocks.
    path.write_bytes(content)
    with pytest.raises(UserError, match="a streamed file has changed"):
        burnish.train(**settings, steps=2, merge=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("delay", [0, 0.02])
def test_killed_worker_raises_training_error(delay):
    """With a nonzero `delay`, the worker is killed while it writes its result."""

    def return_large_result():
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, delay or 1e-6)
        time.sleep(1e-3)
        return bytes(10**8)

    pool = ProcessPool(return_large_result, 2)
    for future in [pool.submit() for _ in range(3)]:
        with pytest.raises(TrainingError, match="ended by SIGKILL"):
            future.result(timeout=30)
    pool.close()
