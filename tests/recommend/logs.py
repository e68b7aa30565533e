"""Generated logs whose right recommendations are known."""

import numpy as np
import pandas as pd

TASTES, ITEMS = 20, 600


def tastes(users=1000, each=12, seed=0):
    """User `u` has only items whose number has the remainder `u % TASTES`. A `genre` and a `club` give that away."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), each)
    item = user % TASTES + TASTES * rng.integers(ITEMS // TASTES, size=len(user))
    features = {"genre": [f"g{each % TASTES}" for each in item], "club": [f"c{each % TASTES}" for each in user]}
    return pd.DataFrame({"user": [f"u{each}" for each in user], "item": item, **features})


def walks(users=1000, each=12, seed=0):
    """Each user goes up or down the items' numbers. Returns the shuffled log, and each user's next item."""
    rng = np.random.default_rng(seed)
    paths = (rng.integers(200, size=(users, 1)) + rng.choice([-1, 1], (users, 1)) * np.arange(each + 1)) % 200
    log = pd.DataFrame({"user": np.repeat(np.arange(users), each), "item": paths[:, :-1].ravel()})
    times = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(np.tile(np.arange(each), users), "h")
    return log.assign(at=times).sample(frac=1, random_state=0), paths[:, -1]


def ratings(users=600, each=40, seed=0):
    """A rating is an item's quality, a user's leniency, an agreement of signs, and noise of 0.3. Some are 0."""
    rng = np.random.default_rng(seed)
    user, item = np.repeat(np.arange(users), each), rng.integers(200, size=users * each)
    rating = item % 3 / 2 + user % 5 / 4 + np.where(user % 2 == item % 2, 1, -1) + rng.normal(0, 0.3, len(user))
    return pd.DataFrame({"user": user, "item": item, "stars": rating.round(1)})
