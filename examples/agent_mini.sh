#!/bin/sh
# mini-swe-agent, with no setup dialog, price lookup or confirmation: `--env.command examples/agent_mini.sh`.
export MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=true
exec mini --yolo --exit-immediately --model openai/policy --task "$(cat)" \
    --config mini.yaml --config model.context_window=32768
