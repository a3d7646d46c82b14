"""Collective operations across the ranks of a run. With one rank, torch is not imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from burnish.utils.errors import TrainingError, UserError

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # The number of ranks on this host.
    cpu_group: Any = None  # The process group for CPU collectives, which never wait for a GPU.

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Return the `value` of every rank, in rank order."""
        if self.world_size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def reduce_flags(self, *flags: bool) -> list[bool]:
        """Return each flag's logical OR over all ranks. Unlike `all_gather`, it pickles nothing."""
        if self.world_size == 1:
            return [*flags]
        import torch.distributed

        counts = torch.tensor(flags, dtype=torch.int32)
        torch.distributed.all_reduce(counts, group=self.cpu_group)
        return counts.bool().tolist()

    def run_on_all_ranks(self, function: Callable[[], Value]) -> list[Value]:
        """Return the result of `function` on every rank. An error on one rank is raised on all."""
        result: Any
        try:
            result = function()
        except (UserError, TrainingError) as error:
            result = error
        results = self.all_gather(result)
        for result in results:
            if isinstance(result, UserError | TrainingError):
                raise result
        return results

    def run_on_main_rank(self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0 only, and return its result on every rank."""
        return self.run_on_all_ranks(function if self.is_main_rank else lambda: None)[0]  # type: ignore[return-value]

    def all_reduce_sum(self, tensor: Any) -> Any:
        """Sum `tensor` over all ranks, in place and on its device."""
        if self.world_size > 1:
            import torch.distributed

            torch.distributed.all_reduce(tensor)
        return tensor
