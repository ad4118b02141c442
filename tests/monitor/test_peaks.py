import pytest

from elf.monitor.progress import peak_flops

# The TPUs have the names in JAX's tpu_info.py, and the GPUs those that NVIDIA's driver gives.
TERAFLOPS = {
    "TPU v4": 275,
    "TPU v4 lite": 137,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7": 1153.5,
    "TPU7x": 1153.5,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GB200": 2500,
}


def test_a_known_device_has_its_own_peak():
    assert {kind: peak_flops(kind) / 1e12 for kind in TERAFLOPS} == TERAFLOPS


@pytest.mark.parametrize("kind", ["cpu", "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"])
def test_another_device_or_a_part_of_one_has_no_peak(kind):
    assert peak_flops(kind) is None
