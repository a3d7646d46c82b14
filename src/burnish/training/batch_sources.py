"""Where the trainer's batches come from."""

from collections.abc import Iterator

from burnish.data.dataset import PreparedDataset
from burnish.data.sampler import BatchSampler
from burnish.training.state import Batch
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import TrainingError, UserError


def read_batches(
    dataset: PreparedDataset, sampler: BatchSampler, step: int, dist_context: DistributedContext
) -> Iterator[Batch]:
    """The batches after `step`. If one rank cannot read its rows, all raise its error."""
    all_references = dataset.iterate_batches(sampler, step)
    has_row_function = any(loader.source.function for loader in dataset.loaders)
    is_read_while_training = has_row_function or not dataset.is_fully_read
    while True:
        references, failure, epoch = None, None, sampler.epoch
        try:
            references = next(all_references, None)
        except (UserError, TrainingError) as error:
            failure = error
        if is_read_while_training and any(dist_context.reduce_flags(bool(failure))):
            failure = next(filter(None, dist_context.all_gather(failure)))
        if failure:
            raise failure
        if references is None:
            return
        yield Batch(
            [store[index] for store, index in references],
            references,
            sampler.get_state(),
            sampler.get_buffer_digests(),
            ends_epoch=sampler.epoch > epoch,
        )
