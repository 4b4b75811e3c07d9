#!/bin/sh
# The pi coding agent, which reads its endpoint from a file: `--env.command examples/agent_pi.sh`.
mkdir -p ~/.pi/agent
cat > ~/.pi/agent/models.json <<EOF
{"providers": {"rollout": {"baseUrl": "$OPENAI_BASE_URL", "api": "openai-completions", "apiKey": "$OPENAI_API_KEY", "models": [{"id": "policy"}]}}}
EOF
PI_OFFLINE=1 PI_TELEMETRY=0 exec pi --print --no-session --provider rollout --model policy
