"""What pip's PyTorch can do on the GPUs of a p5en.48xlarge, and how the rest fails."""

import pytest
import torch

VALUES = torch.arange(1 << 20, dtype=torch.float32)


def test_the_devices_are_described():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 8
    properties = torch.cuda.get_device_properties(7)
    assert (properties.name, properties.major, properties.total_memory) == ("NVIDIA H200", 9, 143771 << 20)


def test_tensors_are_made_and_copied():
    assert not torch.zeros(1000, device="cuda").cpu().any()
    other = torch.empty_like(VALUES, device="cuda:1").copy_(VALUES.cuda().clone())
    assert torch.equal(other.cpu(), VALUES) and other[5].item() == 5


def test_an_event_orders_two_streams():
    source, target = VALUES.pin_memory(), torch.zeros_like(VALUES).pin_memory()
    first, second, event = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(first):
        on_gpu = source.cuda(non_blocking=True)
        event.record()
    with torch.cuda.stream(second):
        event.wait()
        target.copy_(on_gpu, non_blocking=True)
    second.synchronize()
    assert source.is_pinned() and torch.equal(target, VALUES)


def test_the_allocator_gives_memory_back_and_runs_out():
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    tensor = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] <= free - (1 << 29)
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= free
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(150 << 30, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: torch.ones(4, device="cuda"),
        lambda x: torch.arange(4, device="cuda"),
        lambda x: torch.rand(4, device="cuda"),
        lambda x: x + 1,
        lambda x: x.sum(),
        lambda x: x.half(),
        lambda x: x.t().contiguous(),
        lambda x: x.sort()[0],
        lambda x: x.cumsum(0),
        lambda x: x.nonzero(),
        lambda x: x[[1, 3]],
        lambda x: torch.cat([x, x], 1),
    ],
)
def test_a_kernel_is_an_error_that_says_so(compute):
    matrix = VALUES.reshape(1024, 1024).cuda()
    with pytest.raises(RuntimeError, match="runs no kernel"):
        compute(matrix).cpu()
    assert torch.equal(matrix.cpu().flatten(), VALUES)


def test_cublas_is_an_error():
    matrix = VALUES.reshape(1024, 1024).cuda()
    with pytest.raises(RuntimeError):
        (matrix @ matrix).cpu()
