"""From a table of sales to the statistics of each customer in each city. It needs pandas and pyarrow."""

import numpy as np
import pandas as pd

import keyfold as kf

SALES = 100_000

rng = np.random.default_rng(0)
sales = pd.DataFrame(
    {
        "customer": rng.choice(rng.integers(10**11, 10**12, 500), SALES),
        "city": rng.choice(["Lima", "Oslo", "Pune", None], SALES),
        "time": np.datetime64("2025-01-01T00:00:00") + rng.integers(0, 365 * 86400, SALES),
        "amount": np.where(rng.random(SALES) < 0.01, np.nan, rng.lognormal(3, 1, SALES)),
    }
)

groups = kf.group_by(sales.customer, sales.city)  # a sale with no city is in no group
names = ("count", "mean", "std", "median")
statistics = kf.aggregate(sales.amount, groups, names, ddof=1, nan="omit")
report = pd.DataFrame(dict(zip(("customer", "city", *names), groups.keys + statistics, strict=True)))
report["latest"] = kf.aggregate(sales.time, groups, "max")

by_pandas = sales.groupby(["customer", "city"])
expected = by_pandas.amount.agg(names).assign(latest=by_pandas.time.max()).reset_index()
pd.testing.assert_frame_equal(report, expected)
print(report.head())
