# Answers for estimate() with strata, clusters and sampling weights. Run from this folder; needs survey and pROC.
suppressMessages({library(survey); library(pROC); library(jsonlite)})
set.seed(3)
n <- 360
d <- data.frame(stratum = rep(1:6, c(30, 40, 50, 60, 80, 100)), part = sample(c("a", "b"), n, TRUE))
d$psu <- sample(1:5, n, TRUE)
d$w <- round(d$stratum * runif(n, 0.5, 1.5), 3)
d$x <- round(d$stratum + d$psu %% 2 + rexp(n), 3)
d$z <- round(runif(n, 1, 3), 3)
d$event <- as.integer(runif(n) < plogis(d$x - 5))
write.csv(d, "survey.csv", row.names = FALSE, quote = FALSE)

answer <- function(design) {
  jackknife <- as.svrepdesign(design, mse = TRUE)
  pair <- function(found) list(estimate = I(unname(coef(found))), std_error = I(unname(c(SE(found)))))
  means <- svyby(~x, ~part, jackknife, svymean, covmat = TRUE)
  totals <- svyby(~x, ~part, jackknife, svytotal, covmat = TRUE)
  list(
    `mean(x)` = pair(svymean(~x, jackknife)),
    `sum(x)` = pair(svytotal(~x, jackknife)),
    `sum(x) / sum(z)` = pair(svyratio(~x, ~z, jackknife)),
    by = list(`mean(x)` = pair(means), `sum(x)` = pair(totals)),
    contrast = list(`mean(x)` = pair(svycontrast(means, c(1, -1))), `sum(x)` = pair(svycontrast(totals, c(1, -1)))),
    quantile = unname(coef(svyquantile(~x, design, 0.8, qrule = "math")))
  )
}
curve <- roc(d$event, d$x, direction = "<", quiet = TRUE)
answers <- list(
  versions = paste(R.version.string, "survey", packageVersion("survey"), "pROC", packageVersion("pROC")),
  strata = answer(svydesign(~1, strata = ~stratum, weights = ~w, data = d)),
  both = answer(svydesign(~psu, strata = ~stratum, weights = ~w, data = d, nest = TRUE)),
  auc = list(estimate = c(auc(curve)), delong = sqrt(var(curve)))
)
write_json(answers, "survey.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
