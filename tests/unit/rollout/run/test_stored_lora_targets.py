import json

import pytest
import transformers

from rollout.model import lora
from rollout.model.language_model import build_meta_model
from rollout.run.directory import open_run
from rollout.run.resume import restore_stored_defaults
from trainer.settings import TrainSettings


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_resumed_run_adapts_the_layers_that_it_has_trained(is_earlier_release, tmp_path):
    settings = TrainSettings(policy={"lora_rank": 2})
    with open_run(tmp_path, "train", settings, []):
        (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
    if is_earlier_release:
        manifest = json.loads((tmp_path / "run.json").read_text())
        del manifest["skips_unsupported_layers"]
        (tmp_path / "run.json").write_text(json.dumps(manifest))
    for _ in range(2):
        with open_run(tmp_path, "train", restore_stored_defaults(settings, tmp_path), []) as run:
            module = build_meta_model(transformers.DeepseekV3Config(num_hidden_layers=1))
            lora.add_adapter(module, run.settings.policy.resolve_model_path())
        assert any(name.endswith("kv_b_proj") for name in lora.find_adapted_layers(module)) == is_earlier_release
