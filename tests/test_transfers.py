import pytest
import torch

from tests.waits import counting_waits
from trainstep.transfers import read_numbers, upload

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 2), slice(0)])
def test_an_upload_does_not_wait_and_its_source_may_change_at_once(rows):
    source = torch.arange(12).view(4, 3).pin_memory()[rows]
    expected = source.tolist()
    with counting_waits() as waits:
        uploaded = upload(source, torch.device("cuda"))
    source.zero_()
    assert waits == []
    assert uploaded.is_cuda
    assert uploaded.tolist() == expected


def test_numbers_from_both_devices_are_read_exactly_for_one_wait():
    scalars = torch.tensor(2**40 + 1), torch.tensor(0.1).cuda(), torch.tensor(3.0).half().cuda()
    with counting_waits() as waits:
        numbers = read_numbers(*scalars)
    assert len(waits) == 1, waits
    assert numbers == [float(scalar) for scalar in scalars]
