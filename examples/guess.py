"""A multi-turn environment: `rollout train --env.name examples/guess.py:Guess --sampling.max-tokens 8`."""

import random
import re


class Guess:
    system_prompt = "Reply with one number and nothing else."

    def __init__(self, task):
        self.secret = random.Random(task.extra["seed"]).randint(1, 9)
        self.guesses = 0

    def reset(self):
        return "I am thinking of a number from 1 to 9. Guess it."

    def step(self, reply):
        """Return the observation, the reward, whether the episode is done and, optionally, whether it is solved."""
        self.guesses += 1
        number = re.search(r"\d", reply)
        if number and int(number[0]) == self.secret:
            return "Right.", 1 / self.guesses, True, True
        hint = "That is no number." if not number else "Higher." if int(number[0]) < self.secret else "Lower."
        return hint, 0, self.guesses == 4
