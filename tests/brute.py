"""The error bars written out plainly, with dense matrices, to check the streaming ones against."""

import numpy as np
import statsmodels.api as sm
from formulaic import model_matrix
from scipy import stats

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


class Dense:
    def __init__(self, formula, frame, family="gaussian", weights=None, without=()):
        self.data = frame.to_pandas()
        y, x = model_matrix(formula, self.data)
        x = x.drop(columns=list(without))
        self.names, self.x, y = list(x.columns), x.to_numpy(float), y.to_numpy(float)[:, 0]
        kind = FAMILIES[family]
        self.weights = np.ones(len(y)) if weights is None else self.data[weights].to_numpy(float)
        self.fit = sm.GLM(y, self.x, kind, var_weights=self.weights).fit(tol=1e-13, tol_criterion="params", maxiter=500)
        assert self.fit.converged
        mean = self.fit.fittedvalues
        self.information = self.weights * kind.weights(mean)
        self.scores = self.x * (self.information * (y - mean) * kind.link.deriv(mean))[:, None]
        self.hessian = self.x.T @ (self.x * self.information[:, None])
        self.inverse = np.linalg.inv(self.hessian)

    def named(self, values):
        return dict(zip(self.names, values, strict=True))

    def sandwich(self, scores):
        return ((scores @ self.inverse) ** 2).sum(0)

    def hc1(self):
        rows, width = self.x.shape
        return self.named(np.sqrt(self.sandwich(self.scores) * rows / (rows - width)))

    def cr1(self, cluster):
        ids = np.unique(self.data[cluster], return_inverse=True)[1]
        sums = np.zeros((ids.max() + 1, self.x.shape[1]))
        np.add.at(sums, ids, self.scores)
        (rows, width), count = self.x.shape, len(sums)
        return self.named(np.sqrt(self.sandwich(sums) * count / (count - 1) * (rows - 1) / (rows - width)))

    def thin(self, dispersion, kurtosis=0.0):
        """Standard errors and half-widths as if every coefficient were thin; and their degrees of freedom."""
        a = np.sqrt(self.information)[:, None] * self.x @ self.inverse
        leverage = np.sqrt(self.information) * (a * self.x).sum(1)
        hc2 = self.sandwich(self.scores / np.sqrt(1 - leverage)[:, None])
        errors = np.sqrt(np.maximum(hc2, dispersion * self.inverse.diagonal()))
        df = np.maximum((a**2).sum(0) ** 2 / ((a**4).T * (1 + np.maximum(kurtosis, 0) / 2)).sum(1) - 1, 1)
        return self.named(errors), self.named(errors * stats.t.ppf(0.975, df)), self.named(df)

    def jackknife(self, cluster):
        moves = []
        for rows in self.data.groupby(cluster).indices.values():
            own = self.x[rows].T @ (self.x[rows] * self.information[rows, None])
            moves.append(np.linalg.pinv(self.hessian - own, 1e-11) @ self.scores[rows].sum(0))
        return self.named(np.sqrt((np.array(moves) ** 2).sum(0)))
