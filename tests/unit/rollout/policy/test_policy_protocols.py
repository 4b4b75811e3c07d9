from rollout.policy.base import ChatPolicy
from rollout.policy.openai.client import OpenAIPolicy


def test_openai_policy_implements_the_chat_protocol():
    assert issubclass(OpenAIPolicy, ChatPolicy)
