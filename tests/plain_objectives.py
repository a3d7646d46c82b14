"""Each objective as its paper states it, on a Hugging Face model and one sequence at a time."""

import copy
from itertools import groupby

import peft
import torch
import transformers
from torch.nn.functional import logsigmoid


def load_model(directory, adapter=None):
    config = transformers.AutoConfig.from_pretrained(directory)
    model_class = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        model_class = transformers.AutoModelForSeq2SeqLM
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def group_examples(records):
    """`records` are from `preview --json`."""
    if "example" not in records[0]:
        return [[record] for record in records]
    return [[*group] for _, group in groupby(records, lambda record: record["example"])]


def compute_distributions(model, record):
    """Return the log-softmax at each trained token, and those tokens."""
    token_ids, mask = torch.tensor(record["input_ids"]), torch.tensor(record["trained"]).bool()
    if model.config.is_encoder_decoder:
        logits = model(token_ids[None, ~mask], labels=token_ids[None, mask]).logits[0]
    else:
        logits = model(token_ids[None]).logits[0, :-1][mask[1:]]
    return logits.log_softmax(1), token_ids[mask]


def compute_logprobs(model, record):
    distributions, targets = compute_distributions(model, record)
    return distributions[torch.arange(len(targets)), targets]


def compute_log_ratio(model, reference, record):
    return compute_logprobs(model, record).sum() - compute_logprobs(reference, record).sum()


def compute_dpo_loss(model, reference, examples, beta=0.1):
    losses = []
    for pair in examples:
        chosen, rejected = (compute_log_ratio(model, reference, record) for record in pair)
        losses.append(-logsigmoid(beta * (chosen - rejected)))
    return torch.stack(losses).mean()


def compute_orpo_loss(model, _, examples, beta=0.1):
    losses = []
    for pair in examples:
        chosen, rejected = (compute_logprobs(model, record).mean().exp() for record in pair)
        odds_ratio = (chosen / (1 - chosen)) / (rejected / (1 - rejected))
        losses.append(-chosen.log() - beta * logsigmoid(odds_ratio.log()))
    return torch.stack(losses).mean()


def compute_simpo_loss(model, _, examples, beta=2.0, gamma=0.5):
    losses = []
    for pair in examples:
        chosen, rejected = (compute_logprobs(model, record).mean() for record in pair)
        losses.append(-logsigmoid(beta * chosen - beta * rejected - gamma))
    return torch.stack(losses).mean()


def compute_kto_loss(model, reference, examples, beta=0.1, undesirable_weight=1):
    mismatched = []
    for index, example in enumerate(examples):
        prompt = example[0]["input_ids"][: example[0]["trained"].index(1)]
        for other in examples[index - 1]:
            start = other["trained"].index(1)
            trained = [0] * len(prompt) + other["trained"][start:]
            record = {"input_ids": prompt + other["input_ids"][start:], "trained": trained}
            mismatched.append(compute_log_ratio(model, reference, record))
    kl, losses = torch.stack(mismatched).mean().clamp(min=0).detach(), []
    for record in (record for example in examples for record in example):
        log_ratio = compute_log_ratio(model, reference, record)
        if record["chosen"]:
            losses.append(1 - torch.sigmoid(beta * (log_ratio - kl)))
        else:
            losses.append(undesirable_weight * (1 - torch.sigmoid(beta * (kl - log_ratio))))
    return torch.stack(losses).mean()


def compute_distillation_loss(model, teacher, examples):
    divergences = []
    for (record,) in examples:
        student_logprobs, teacher_logprobs = (
            compute_distributions(x, record)[0] for x in (model, teacher)
        )
        divergences.append((teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(1))
    return torch.cat(divergences).mean()


LOSS_FUNCTIONS = {
    "dpo": compute_dpo_loss,
    "orpo": compute_orpo_loss,
    "simpo": compute_simpo_loss,
    "kto": compute_kto_loss,
    "distill": compute_distillation_loss,
}


def train_with_sgd(model, objective, batches, lr, frozen_model=None, **options):
    """Train `model` in place, and return each step's loss and gradient norm."""
    frozen_model = (frozen_model or copy.deepcopy(model)).requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.SGD(parameters, lr), []
    for batch in batches:
        optimizer.zero_grad()
        loss = LOSS_FUNCTIONS[objective](model, frozen_model, batch, **options)
        loss.backward()
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, torch.inf).item()))
        optimizer.step()
    return results
