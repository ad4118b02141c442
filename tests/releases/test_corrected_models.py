"""A run of elf 0.1 whose model now trains or evaluates differently resumes, and says what changed."""

import shutil

import pytest
from flax import linen as nn
from flax import nnx

import elf
from tests import runs, toys
from tests.releases import stories


class OwnTrain(toys.NnxNet):
    def train(self):
        super().train()
        self.norm.eval()


class ModeField(nn.Module):
    """It has the variables of `toys.LinenNet`."""

    training: bool = True

    @nn.compact
    def __call__(self, x):
        net = toys.LinenNet(4)
        nn.share_scope(self, net)
        return net(x, self.training)


@pytest.mark.parametrize(
    ("name", "build", "change"),
    [("nnx", lambda: OwnTrain(nnx.Rngs(0)), r"own `train\(\)` is now called"), ("muon", ModeField, "field `training`")],
    ids=["own train", "mode field"],
)
def test_a_released_run_of_a_corrected_model_resumes_with_a_warning(tmp_path, monkeypatch, name, build, change):
    shutil.unpack_archive(stories.FOLDER / "0.1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    task = elf.FlaxTask(build(), toys.cross_entropy, inputs="x")
    with pytest.warns(elf.ElfWarning, match=f"saved by elf 0.1.*{change}"):
        assert elf.train(f"runs/{name}/config.yaml", f"runs/{name}", task=task).step == 12
    assert runs.saved(f"runs/{name}")[-1] == 12
