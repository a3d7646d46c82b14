"""Row indexing with repeated indices, summed in a fixed order so that a resumed run is exact.

On a GPU, `index_add_` and the backward pass of `index_select` use atomic additions, and
`index_put_` sorts. On a CPU, `index_put_` is the one that uses atomic additions.
"""

from torch import Tensor


def select_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor[indices] if tensor.is_cuda else tensor.index_select(0, indices)


def add_rows(destination: Tensor, indices: Tensor, values: Tensor) -> None:
    if destination.is_cuda:
        destination.index_put_((indices,), values, accumulate=True)
    else:
        destination.index_add_(0, indices, values)
