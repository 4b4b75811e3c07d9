"""A judge for `serve_mock_endpoint`, which scores a reply by its length and costs 1 for each request."""

import json
import re

from mock_endpoint import USAGE, make_completion


def grade_by_length(body, finish="stop", max_score=100):
    system, user = (message["content"] for message in body["messages"])
    scores = ", ".join(str(len(reply) % (max_score + 1)) for reply in json.loads(user)["replies"])
    label = re.search(r"verdict-\w+", system)[0]
    return make_completion(f"An assessment.\n**{label}:** {scores}", finish, USAGE | {"cost": 1})


def make_judge_table(server, **options):
    return {"function": "judge", "rubric": "Longer is better.", "model": "m", "base_url": server.url} | options
