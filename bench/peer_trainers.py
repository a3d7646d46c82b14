"""TRL's trainer for each objective, on pre-tokenized rows in their order. For train_peer.py."""

import datasets
import torch
import transformers
import trl


class PreparedDataMixin:
    def _get_train_sampler(self, *args, **kwargs):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class PreparedPairsMixin(PreparedDataMixin):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset


def create_trainer(job, model, tokenizer, rows, arguments, is_evaluating):
    """`rows` have `input_ids` and `labels`. A pair is two rows, the chosen one first."""
    if model.config.is_encoder_decoder:
        configure = configure_seq2seq
    else:
        configure = CONFIGURE_FUNCTIONS[job.get("objective", "sft")]
    trainer_class, rows, options = configure(job, model, tokenizer, rows, arguments)
    return trainer_class(
        model=model,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows[:1] if is_evaluating else rows),
        eval_dataset=datasets.Dataset.from_list(rows) if is_evaluating else None,
        **options,
    )


def get_max_length(rows):
    return max(len(row["input_ids"]) for row in rows)


def split_prompt_and_answer(row):
    answer_ids = [label for label in row["labels"] if label != -100]
    prompt_length = next(index for index, label in enumerate(row["labels"]) if label != -100)
    return row["input_ids"][:prompt_length], answer_ids


def configure_sft(job, model, tokenizer, rows, arguments):
    class Trainer(PreparedDataMixin, trl.SFTTrainer):
        pass

    return Trainer, rows, {"args": trl.SFTConfig(max_length=get_max_length(rows), **arguments)}


def configure_seq2seq(job, model, tokenizer, rows, arguments):
    """TRL does not support encoder-decoder models, so they use the transformers trainer."""

    class Trainer(PreparedDataMixin, transformers.Seq2SeqTrainer):
        pass

    def compute_loss(outputs, labels, num_items_in_batch):
        """Normalize per step. T5's own loss is a micro-batch mean, which the trainer would sum."""
        logits = outputs.logits.flatten(0, 1).float()
        loss_sum = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
        return loss_sum / num_items_in_batch

    rows = [{"input_ids": x, "labels": y} for x, y in map(split_prompt_and_answer, rows)]
    options = {
        "args": transformers.Seq2SeqTrainingArguments(**arguments),
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer, model),
        "compute_loss_func": compute_loss,
    }
    return Trainer, rows, options


def configure_dpo(job, model, tokenizer, rows, arguments):
    class Trainer(PreparedPairsMixin, trl.DPOTrainer):
        pass

    parts = [*map(split_prompt_and_answer, rows)]
    pairs = [
        {"prompt_ids": prompt_ids, "chosen_ids": chosen_ids, "rejected_ids": rejected_ids}
        for (prompt_ids, chosen_ids), (_, rejected_ids) in zip(parts[::2], parts[1::2], strict=True)
    ]
    return Trainer, pairs, {"args": trl.DPOConfig(max_length=get_max_length(rows), **arguments)}


def configure_kto(job, model, tokenizer, rows, arguments):
    class Trainer(PreparedPairsMixin, trl.KTOTrainer):
        pass

    parts, step_size = [*map(split_prompt_and_answer, rows)], 2 * job["batch"]
    answers = [
        {
            "prompt_ids": prompt_ids,
            "completion_ids": answer_ids,
            # As in Burnish: the answer of the step's previous pair.
            "KL_completion_ids": parts[index - index % step_size + (index - 2) % step_size][1],
            "label": index % 2 == 0,
        }
        for index, (prompt_ids, answer_ids) in enumerate(parts)
    ]
    arguments["per_device_train_batch_size"] *= 2  # TRL counts answers, not pairs.
    config = trl.KTOConfig(max_length=2 * get_max_length(rows), **arguments)
    return Trainer, answers, {"args": config}


def configure_distillation(job, model, tokenizer, rows, arguments):
    """With these settings, GKD is the forward KL on the data's own answers."""
    from trl.experimental import gkd

    class Trainer(PreparedDataMixin, gkd.GKDTrainer):
        pass

    teacher = transformers.AutoModelForCausalLM.from_pretrained(job["teacher"], dtype=model.dtype)
    options = {
        "args": gkd.GKDConfig(
            lmbda=0.0, beta=0.0, temperature=1.0, max_length=get_max_length(rows), **arguments
        ),
        "teacher_model": teacher,
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer),
    }
    return Trainer, rows, options


CONFIGURE_FUNCTIONS = {
    "sft": configure_sft,
    "dpo": configure_dpo,
    "kto": configure_kto,
    "distill": configure_distillation,
}
