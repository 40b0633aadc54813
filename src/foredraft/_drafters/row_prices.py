"""Says what chance a drafted token needs to get a row, when later rows may be cheaper.

With experts, row prices may fall, so a row that loses can still open the way to rows that gain
more. If prices never fall, the floor and the break-even chance below are both just the row's price.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

from foredraft._types.options import Acceptance


class RowPrices:
    def __init__(self, prices: Sequence[float], rule: Acceptance) -> None:
        self._prices = self._floors = prices
        # Rejection sampling is exact only if a token's inclusion does not depend on which token was
        # drawn. The chances of its descendants do, so under that rule each row must pay for itself.
        if rule != "ratio":
            self._floors = list(accumulate(reversed(prices), min))[::-1]

    @property
    def first_is_costly(self) -> bool:
        """Whether the first row costs more than the second, as it does with experts."""
        return len(self._prices) > 1 and self._prices[0] > self._prices[1]

    def price(self, row: int) -> float:
        return self._prices[row] if row < len(self._prices) else math.inf

    def floor(self, row: int) -> float:
        """The lowest price from this row on. Candidates below it can gain nothing, in any row."""
        return self._floors[row] if row < len(self._floors) else math.inf

    def break_even(self, row: int, agreement: float, sequences: int) -> float:
        """The chance at which a token in this row pays, if a model goes on drafting after it.

        Each level of the drafts has one token for each sequence, and is `agreement` times as likely
        as the level before. The result is the least that makes some number of those rows pay.
        """
        least, price, tokens, end = self.price(row), self.price(row), 1.0, row
        while self.floor(end) < self.price(end):
            end += 1
            price += self.price(end)
            tokens += agreement ** ((end - row) // sequences)
            least = min(least, price / tokens)
        return least
