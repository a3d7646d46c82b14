"""The examples in each step depend only on the recipe and its seed."""

import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_jsonl

from burnish import UserError, recipe
from burnish.data.dataset import prepare_dataset
from burnish.data.encoder import ModelLimits
from burnish.data.inspection import inspect_sources
from burnish.data.sampler import BatchSampler
from burnish.utils.distributed import DistributedContext


def create_numbered_rows(start, stop):
    """Return pre-tokenized rows whose token IDs equal their row numbers."""
    return [{"input_ids": [number] * (2 + number % 7)} for number in range(start, stop)]


def prepare_rows(base_model, data, **overrides):
    settings = recipe.load_recipe(None, model=base_model, data=data, **overrides)
    dataset = prepare_dataset(
        settings, inspect_sources(settings), ModelLimits(1024, 999, False), DistributedContext()
    )
    dataset.require_valid()
    return dataset


def get_row_numbers(steps):
    return [
        [int(store[index].sequences[0].token_ids[0]) for store, index in step] for step in steps
    ]


def list_steps(dataset):
    return get_row_numbers(dataset.iterate_batches(BatchSampler(dataset.recipe, dataset.loaders)))


def test_unshuffled_epoch_keeps_order_and_partial_last_batch(base_model):
    dataset = prepare_rows(
        base_model,
        [create_numbered_rows(0, 3), create_numbered_rows(3, 5)],
        batch=2,
        steps=5,
        shuffle=False,
    )
    assert list_steps(dataset) == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]
    dataset = prepare_rows(base_model, create_numbered_rows(0, 8), batch=2, epochs=1.5)
    assert len(list_steps(dataset)) == 6


BATCH_SETTINGS = st.sampled_from(
    [{"batch": 1}, {"batch": 4}, {"batch_tokens": 5}, {"batch_tokens": 21}]
)


@given(st.integers(1, 30), st.integers(1, 30), BATCH_SETTINGS, st.booleans())
def test_each_example_is_sampled_once_per_epoch(
    base_model, first_count, second_count, batch_settings, is_streamed
):
    row_count = first_count + second_count
    sources = [create_numbered_rows(0, first_count), create_numbered_rows(first_count, row_count)]
    dataset = prepare_rows(
        base_model, sources, epochs=2, stream=is_streamed, shuffle_buffer=7, **batch_settings
    )
    steps = list_steps(dataset)
    row_numbers = [number for step in steps for number in step]
    assert sorted(row_numbers[:row_count]) == sorted(row_numbers[row_count:]) == [*range(row_count)]
    assert dataset.step_count == (len(steps) if dataset.is_fully_read else None)
    if "batch_tokens" in batch_settings:
        for step in steps:
            token_count = sum(2 + number % 7 for number in step)
            assert len(step) == 1 or token_count <= batch_settings["batch_tokens"]


def test_seed_determines_order(base_model):
    def sample_steps(seed):
        return list_steps(
            prepare_rows(base_model, create_numbered_rows(0, 30), batch=30, epochs=2, seed=seed)
        )

    assert sample_steps(1) == sample_steps(1) != sample_steps(2)
    assert sample_steps(1)[0] != sample_steps(1)[1]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_source_weights_set_sampling_fractions(base_model, is_streamed):
    sources = [
        {"rows": create_numbered_rows(0, 4), "weight": 3},
        {"rows": create_numbered_rows(4, 100), "weight": 1},
    ]
    steps = list_steps(
        prepare_rows(base_model, sources, batch=4, steps=40, stream=is_streamed, shuffle_buffer=9)
    )
    counts = Counter(number for step in steps for number in step)
    assert [counts[number] for number in range(4)] == [30] * 4
    assert len(counts) == 44


@given(BATCH_SETTINGS, st.booleans(), st.booleans(), st.integers(0, 30))
def test_sampler_resumes_from_saved_state(
    base_model, batch_settings, is_streamed, is_weighted, step_count
):
    files = (
        write_jsonl("a.jsonl", create_numbered_rows(0, 23)),
        write_jsonl("b.jsonl", create_numbered_rows(23, 30)),
    )
    sources = [{"path": name, "weight": 1 if is_weighted else None} for name in files]
    dataset = prepare_rows(
        base_model, sources, steps=40, stream=is_streamed, shuffle_buffer=5, **batch_settings
    )
    sampler = BatchSampler(dataset.recipe, dataset.loaders)
    first_steps = get_row_numbers(sampler.draw_batch() for _ in range(step_count))
    resumed_sampler = BatchSampler(
        dataset.recipe, dataset.loaders, json.loads(json.dumps(sampler.get_state()))
    )
    assert first_steps + get_row_numbers(
        dataset.iterate_batches(resumed_sampler, step_count)
    ) == list_steps(dataset)


def test_stream_is_read_lazily(base_model):
    file = Path(write_jsonl("a.jsonl", create_numbered_rows(0, 100)))
    file.write_text(file.read_text() + "broken")
    dataset = prepare_rows(base_model, file, stream=True, shuffle_buffer=10, batch=5, steps=4)
    assert sorted(number for step in list_steps(dataset) for number in step) == [*range(20)]


def test_held_out_rows_are_excluded_from_training(base_model):
    dataset = prepare_rows(
        base_model, create_numbered_rows(0, 50), eval_data=0.1, batch=50, epochs=2
    )
    held_out_numbers = get_row_numbers([dataset.iterate_eval_references()])[0]
    assert len(held_out_numbers) == 5
    assert [sorted(step + held_out_numbers) for step in list_steps(dataset)] == [[*range(50)]] * 2


def test_row_function_reruns_each_epoch_reproducibly(base_model):
    code = "import random\ndef f(r):\n    r['input_ids'][0] += random.randrange(500)\n    return r"
    Path("mine.py").write_text(code + "\ndef g(row):\n    return row['absent']")

    def sample_steps():
        settings = {"function": "mine.py:f", "batch": 3000, "epochs": 2, "shuffle": False}
        return list_steps(prepare_rows(base_model, create_numbered_rows(0, 300) * 10, **settings))

    first_epoch, second_epoch = sample_steps()
    assert first_epoch != second_epoch
    assert sample_steps() == [first_epoch, second_epoch]
    with pytest.raises(UserError, match=r"row 1: mine\.py:g raised KeyError"):
        prepare_rows(base_model, create_numbered_rows(0, 3), function="mine.py:g")
