import pytest

from corelet.cgroupslib import CgroupError, read_huge_pages
from corelet.cgroupslib._huge_pages import limit_huge_pages


def test_only_pages_that_were_reserved_count(tmp_path):
    for kilobytes, total, surplus in ((64, 3, 0), (2048, 10, 4), (32768, 2, 2), (1048576, 1, 0)):
        (pool := tmp_path / f"hugepages-{kilobytes}kB").mkdir()
        (pool / "nr_hugepages").write_text(f"{total}\n")
        (pool / "surplus_hugepages").write_text(f"{surplus}\n")
    assert read_huge_pages(tmp_path) == {"64KB": 3, "2MB": 6, "1GB": 1}


def test_a_missing_controller_fails_only_a_task_that_asks(tmp_path):
    limit_huge_pages(tmp_path, tmp_path, {"2MB": 0}, is_v1=True)
    with pytest.raises(CgroupError, match="Mount the hugetlb controller"):
        limit_huge_pages(tmp_path, tmp_path, {"2MB": 1}, is_v1=True)
