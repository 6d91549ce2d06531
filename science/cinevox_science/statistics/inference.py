"""t tests that ignore NaN, and control of the false discovery rate."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Loads `scipy.stats`, which is slow to import, on first use.

from cinevox_science.arrays import Array

SIGNIFICANT_Q = 0.01


@dataclass(frozen=True)
class MeanTest:
    """A two-sided test of the mean against zero. With `n` < 2, `se`, `t` and `p` are NaN."""

    n: Any
    mean: Any
    se: Any
    t: Any
    p: Any


def compute_nan_mean(values: Array, axis: int = 0) -> Any:
    """Average along `axis` in float64, ignoring NaN. An empty mean is NaN, without a warning."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, np.float64) / np.sum(~np.isnan(values), axis)


def compute_t_test(values: Array) -> MeanTest:
    """Test `values` along the first axis. `t` and `p` are NaN for identical values, such as
    censored ones, because they give no estimate of the variance."""
    n, mean = np.sum(~np.isnan(values), 0), compute_nan_mean(values)
    with np.errstate(invalid="ignore", divide="ignore"):
        se = np.sqrt(compute_nan_mean((values - mean) ** 2) / (n - 1))
        t = mean / np.where(se > 1e-12 * np.abs(mean), se, np.nan)
    return MeanTest(n, mean, se, t, 2 * scipy.stats.t.sf(np.abs(t), n - 1))


def compute_welch_p_value(a: Array, b: Array) -> float:
    """Return the two-sided p for equal means of two 1-D samples, ignoring NaN. It is NaN if a
    sample has fewer than two values, or if both are constant."""
    a, b = (sample[~np.isnan(sample)].astype(np.float64) for sample in (a, b))
    if min(len(a), len(b)) < 2 or not a.var(ddof=1) / len(a) + b.var(ddof=1) / len(b) > 1e-20:
        return np.nan
    moments = [(sample.mean(), sample.std(ddof=1), len(sample)) for sample in (a, b)]
    test = scipy.stats.ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False)
    return float(test.pvalue)


def compute_q_values(p: Array) -> Array:
    """Return the Benjamini–Hochberg q of the values of `p` that are not NaN, in the same shape."""
    q, tested_mask = np.full(p.shape, np.nan), ~np.isnan(p)
    q[tested_mask] = scipy.stats.false_discovery_control(p[tested_mask])
    return q
