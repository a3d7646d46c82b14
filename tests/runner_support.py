"""Tiny adapted models, random samples, and comparisons of their gradients."""

import copy

import numpy as np
import pytest
import torch
import transformers
from tiny import create_tiny_config

from burnish.data.sample import TokenSequence, create_samples, get_sequences
from burnish.model.adapters import apply_adapters
from burnish.objectives.sft import SFTObjective
from burnish.parallel.step_loss import StepLoss
from burnish.recipe import ModelOptions, load_recipe

CPU = torch.device("cpu")


def create_options(method="lora", **keys):
    return ModelOptions.from_recipe(load_recipe(None, model="m", data="d", method=method, **keys))


def build_model(model_type, method, new_token_ids=(), lora=None, **config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        create_tiny_config(model_type, **config), attn_implementation="eager"
    )
    options = create_options(method, lora={"rank": 4, **(lora or {})})
    apply_adapters(model, options, [*new_token_ids])
    with torch.no_grad():
        for parameter in model.parameters():  # Initial adapters, biases and norms hide mistakes.
            parameter += 0.03 * torch.randn_like(parameter)
    return model


def create_random_samples(lengths, seed=0):
    generator, sequences = np.random.default_rng(seed), []
    for length in lengths:
        loss_mask = generator.random(length) < 0.6
        loss_mask[0], loss_mask[generator.integers(1, length)] = False, True
        token_ids = generator.integers(99, size=length).astype(np.int32)
        sequences.append(TokenSequence(token_ids, loss_mask))
    return create_samples(sequences)


def create_overlapping_samples(shapes, seed):
    """Each shape is the length shared with the previous sequence, added, and untrained."""
    generator, sequences, token_ids = np.random.default_rng(seed), [], np.empty(0, np.int32)
    for shared_length, added_length, untrained_length in shapes:
        suffix = generator.integers(99, size=added_length)
        token_ids = np.r_[token_ids[:shared_length], suffix].astype(np.int32)
        loss_mask = np.arange(len(token_ids)) >= min(untrained_length, len(token_ids) - 1)
        sequences.append(TokenSequence(token_ids, loss_mask))
    return create_samples(sequences)


def get_gradients(model):
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


def compute_hf_gradients(model, samples):
    """The summed loss and its gradients, from the Hugging Face model on each sequence alone."""
    model, total_loss = copy.deepcopy(model), 0
    for sequence in get_sequences(samples):
        input_ids = torch.tensor(sequence.token_ids[None]).long()
        labels = input_ids.masked_fill(~torch.tensor(sequence.loss_mask), -100)
        loss = model(input_ids, labels=labels).loss * sequence.trained_token_count
        loss.backward()
        total_loss += loss.item()
    return total_loss, get_gradients(model)


def compute_runner_gradients(runner, micro_batches, checkpointed_layer_count=0, objective=None):
    step_loss = StepLoss(objective or SFTObjective(), torch.ones((), device=runner.device))
    total_loss = 0
    for batch in micro_batches:
        token_weights = step_loss.get_token_weights(batch)
        output = runner.compute_logprobs(batch, token_weights, checkpointed_layer_count)
        loss = step_loss.compute_losses(batch, output, token_weights)[:, 0].sum()
        loss.backward()
        total_loss += loss.item()
    return total_loss, get_gradients(runner.model)


def assert_results_close(actual, expected, tolerance=2e-4):
    (actual_loss, actual_gradients), (expected_loss, expected_gradients) = actual, expected
    assert actual_loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert actual_gradients.keys() == expected_gradients.keys()
    floor = 0.01 * max(gradient.norm() for gradient in expected_gradients.values())
    for name, gradient in expected_gradients.items():
        error = (actual_gradients[name] - gradient).norm()
        assert error <= tolerance * (gradient.norm() + floor), name
