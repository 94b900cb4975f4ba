"""An environment in TRL's form. Its public methods are the model's tools."""


class GuessingGame:
    def reset(self, secret: int, highest: int, **_: object) -> str:
        """Gets the row's columns. What it returns is added to the prompt."""
        self.secret, self.guesses, self.has_won = secret, 0, False
        return f" It is from 1 to {highest}."

    def guess(self, number: int) -> str:
        """Tells whether the secret number is higher or lower.

        Args:
            number: The guess.
        """
        if self.has_won:
            raise ValueError("the game is over")
        self.guesses += 1
        self.has_won = number == self.secret
        return "Right!" if self.has_won else "Higher." if number < self.secret else "Lower."

    def get_reward(self) -> float:
        return 1 - 0.05 * self.guesses if self.has_won else 0
