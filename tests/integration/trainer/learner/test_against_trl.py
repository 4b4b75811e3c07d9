import numpy as np
import pytest
import tiny
import torch
from learners import count_trained_tokens

from rollout.model.language_model import LanguageModel
from trainer.advantages import compute_grpo_advantages
from trainer.data.samples import TrainingSample
from trainer.learner.learner import Learner
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainerSettings

GROUP_SIZE = 4


@pytest.mark.slow
def test_learner_gradient_equals_trl_gradient(tmp_path):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, module, rollouts, expected = tiny.make_tokenizer(), tiny.make_model(), [], {}
    module.lm_head.weight.data[tokenizer.eos_token_id] *= 4  # This varies the completions' lengths.

    def compute_rewards(prompts, completion_ids, **_):
        rewards = [
            0.5 if "flat" in prompt else tokens[0] % 5 / 4
            for prompt, tokens in zip(prompts, completion_ids, strict=True)
        ]
        rollouts.extend(zip(prompts, completion_ids, rewards, strict=True))
        return rewards

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    initial_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    config = GRPOConfig(
        tmp_path,
        max_steps=1,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=3,
        max_completion_length=24,
        temperature=0.8,
        loss_type="dapo",
        max_grad_norm=1e9,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    prompts = Dataset.from_dict({"prompt": ["A question", "A much longer question", "A flat group"]})
    GRPOTrainer(
        module, compute_rewards, config, prompts, processing_class=tokenizer, callbacks=[GradientRecorder()]
    ).train()

    learner_module = tiny.make_model()
    learner_module.load_state_dict(initial_state)
    samples = []
    for first in range(0, len(rollouts), GROUP_SIZE):
        group = rollouts[first : first + GROUP_SIZE]
        advantages = compute_grpo_advantages([reward for _, _, reward in group])
        for (prompt, completion, _), advantage in zip(group, advantages, strict=True):
            tokens = np.array(tokenizer.encode(prompt) + completion, np.int32)
            positions = np.arange(len(tokens) - len(completion), len(tokens))
            logprobs = tiny.compute_reference_logprobs(learner_module, tokens, positions, 0.8).detach().numpy()
            samples.append(TrainingSample.from_positions(tokens, positions, logprobs, advantage))
    assert len(samples) == 3 * GROUP_SIZE
    assert len({len(sample.positions) for sample in samples}) > 1

    settings = TrainerSettings()
    learner = Learner(LanguageModel(learner_module), torch.float32, settings, GrpoLoss(settings), temperature=0.8)
    learner.compute_gradients([sample for sample in samples if sample.advantages.any()], count_trained_tokens(samples))
    for name, master in learner.master_weights.items():
        assert expected[name].abs().max() > 1e-3
        torch.testing.assert_close(master.grad, expected[name].flatten(), atol=1e-5, rtol=0)
