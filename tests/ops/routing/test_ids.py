import pytest
import torch

from ops.routing.ids import ids_in_range

on_the_host = pytest.mark.parametrize("backend", ["portable", "cpu"], indirect=True)


@on_the_host
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_both_ends_of_the_range(backend, dtype):
    ids = torch.tensor([[-1, 4], [0, 2]], dtype=dtype).t()
    assert ids_in_range(ids, -1, 5, "op", "ids").tolist() == ids.tolist()
    assert ids_in_range(ids, -1, 2**32, "op", "ids").dtype == torch.int64
    with pytest.raises(IndexError, match=r"op: ids must lie in \[0, 5\), got ids\[0, 0\] = -1"):
        ids_in_range(ids, 0, 5, "op", "ids")
    with pytest.raises(IndexError, match=r"op: ids must lie in \[-1, 4\), got ids\[1, 0\] = 4"):
        ids_in_range(ids, -1, 4, "op", "ids")


@pytest.mark.usefixtures("seven_threads")
def test_every_thread_reports_a_stray_id():
    for position in range(9):
        ids = torch.zeros(9, dtype=torch.int64)
        ids[position] = 1
        with pytest.raises(IndexError, match=rf"ids\[{position}\] = 1"):
            ids_in_range(ids, 0, 1, "op", "ids")
