import errno
import io
import json
from pathlib import Path

import pytest

from corelet.cgroupslib import CgroupError, CpuSet, NumaNode, _topology, read_topology
from tests.support import reference_files

cpus = CpuSet.parse


def topology_of(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return read_topology(root)


def system(files):
    return {f"sys/devices/system/{name}": text for name, text in files.items()}


@pytest.mark.reference
@pytest.mark.parametrize("path", reference_files("placement/machines/*.json"))
def test_real_machines(path, tmp_path):
    machine = json.loads(path.read_text())
    topology = topology_of(tmp_path, machine["files"])
    in_nodes = CpuSet.union(node.cpus for node in topology.nodes.values())
    assert machine["expected"] == {
        "online_cpus": str(topology.cpus),
        "sockets": len(topology.sockets),
        "socket_cpus": {str(id_): str(members) for id_, members in topology.sockets.items()},
        "physical_cores": len(topology.cores),
        "sibling_groups": list(map(str, topology.cores)),
        "numa_nodes": {str(id_): str(node.cpus) for id_, node in topology.nodes.items()},
        "cpus_without_node": str(topology.cpus - in_nodes),
        "l3_groups": list(map(str, topology.l3_groups)),
    }


@pytest.mark.reference
@pytest.mark.parametrize("path", reference_files("placement/machines/*.json"))
def test_only_hybrid_chips_have_efficiency_cpus(path, tmp_path):
    hybrids = {"intel-hybrid": "12-19", "arm-big-little": "0-2", "arm-hybrid-2-l3": "0-4,10-14"}
    topology = topology_of(tmp_path, json.loads(path.read_text())["files"])
    assert str(topology.efficiency_cpus) == hybrids.get(path.stem, "")


def test_offline_cpus_sparse_nodes_and_masks(tmp_path):
    files = {
        "cpu/online": "0-1,33\n\0",
        "node/node0/cpulist": "0-3\n",
        "node/node0/meminfo": "\nNode 0 MemTotal:    2048 kB\nNode 0 MemFree: 1 kB\n",
        "node/node0/distance": "10 20 80\n",
        "node/node8/cpumap": "00000003,00000000\n",
        "node/node10/cpulist": "\n",
    }
    for cpu, siblings, socket, khz in (
        (0, "0-1", 0, 3000),
        (1, "0-1", 0, 3000),
        (33, "32-33", 7, 2000),
    ):
        files |= {
            f"cpu/cpu{cpu}/topology/thread_siblings_list": siblings,
            f"cpu/cpu{cpu}/topology/physical_package_id": f"{socket}\n",
            f"cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq": f"{khz}000\n",
            f"cpu/cpu{cpu}/cache/index2/level": "2\n",
            f"cpu/cpu{cpu}/cache/index2/shared_cpu_list": siblings,
            f"cpu/cpu{cpu}/cache/index3/level": "3\n",
            f"cpu/cpu{cpu}/cache/index3/shared_cpu_list": "0-33\n",
        }
    topology = topology_of(tmp_path, system(files))
    assert topology.cores == (cpus("0-1"), cpus("33"))
    assert topology.sockets == {0: cpus("0-1"), 7: cpus("33")}
    assert topology.l3_groups == (cpus("0-1,33"),)
    assert topology.max_mhz == {0: 3000, 1: 3000, 33: 2000}
    assert topology.performance_cpus == cpus("0-1")
    assert topology.nodes == {
        0: NumaNode(cpus=cpus("0-1"), memory_bytes=2 << 20, distances={0: 10, 8: 20, 10: 80}),
        8: NumaNode(cpus=cpus("33")),
        10: NumaNode(cpus=cpus("")),
    }


def test_a_bare_sysfs_gives_one_socket_of_single_threads(tmp_path):
    topology = topology_of(tmp_path, system({"cpu/online": "0-1\n"}))
    assert topology.cores == (cpus("0"), cpus("1"))
    assert (topology.sockets, topology.nodes, topology.l3_groups) == ({0: cpus("0-1")}, {}, ())


@pytest.mark.parametrize(
    ("files", "cause"), [({}, "online is missing"), ({"cpu/online": "all"}, "'all' in a cpu list")]
)
def test_an_unreadable_sysfs_is_named(tmp_path, files, cause):
    with pytest.raises(CgroupError, match=f"cannot read the cpu topology under .*{cause}"):
        topology_of(tmp_path, system(files))


def test_a_lack_of_descriptors_is_not_a_machine_without_siblings(tmp_path, monkeypatch):
    def open_file(path, *arguments, **options):
        if Path(path).name != "online":
            raise OSError(errno.EMFILE, "Too many open files")
        return io.BytesIO(b"0-1")

    monkeypatch.setattr(_topology, "open", open_file, raising=False)
    with pytest.raises(CgroupError, match="Too many open files"):
        read_topology(tmp_path)
