"""Loading a learner with one rank."""

import pytest
import tiny
import torch

from trainer.learner.distributed import DistributedContext
from trainer.learner.loading import load_learner
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainSettings

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_weights_are_on_the_device_and_masters_have_the_stored_precision(lora_rank, device, tmp_path):
    """As in Qwen3.5's checkpoints, some tensors are stored in a wider dtype than `config.json` names."""
    original = tiny.make_model("qwen3").bfloat16()
    original.model.norm.weight.data = torch.rand(64)
    original.save_pretrained(tmp_path)
    settings = TrainSettings(policy={"model": str(tmp_path), "dtype": "bfloat16", "lora_rank": lora_rank})
    learner = load_learner(settings, GrpoLoss(settings.trainer), DistributedContext(device))
    module = learner.model.module
    assert learner.model.supports_tree_attention
    assert {tensor.device.type for tensor in (*module.parameters(), *module.buffers())} == {device}
    parameters = {name.replace(".base_layer", ""): parameter for name, parameter in module.named_parameters()}
    for name, expected in original.named_parameters():
        assert torch.equal(parameters[name].cpu(), expected.bfloat16())
        assert lora_rank or torch.equal(learner.master_weights[name].cpu(), expected.float().flatten())
