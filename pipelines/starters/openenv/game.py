"""A guessing game, as an OpenEnv environment. Nothing in it knows of rollbook."""

import random
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

GUESSES = 3
CHOICES = 5


class Guess(Action):
    """Guesses the number."""

    number: int


class Hint(Observation):
    text: str


class GuessingGame(Environment[Guess, Hint, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True
    secret = 0
    guesses = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Hint:
        chance = random.Random(seed)
        low = chance.randrange(10, 990)
        self.secret = low + chance.randrange(CHOICES)
        self.guesses = 0
        return Hint(text=f"Guess my number, which is from {low} to {low + CHOICES - 1}. You have {GUESSES} guesses.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Hint:
        self.guesses += 1
        if action.number == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        direction = "higher" if self.secret > action.number else "lower"
        return Hint(text=f"It is {direction}. Guess again.", reward=0.0, done=self.guesses == GUESSES)

    @property
    def state(self) -> State:
        return State(step_count=self.guesses)


app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=256)
