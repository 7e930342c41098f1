# Writes models.json from data.csv. Run from this folder: Rscript make_models.R
library(glmnet)
library(mgcv)

d <- read.csv("data.csv")
d$wavy <- d$y + sin(2 * d$z)
numbers <- function(values) paste0("[", paste(sprintf("%.17g", values), collapse = ", "), "]")
entry <- function(name, ...) {
  parts <- list(...)
  sprintf('"%s": {%s}', name, paste(sprintf('"%s": %s', names(parts), sapply(parts, numbers)), collapse = ",\n  "))
}

# The space and penalty of s(x, k=10). The outer knots only choose a basis for it.
knots <- lapply(d[c("x", "z")], function(v) c(min(v) - 3:1, quantile(v, 0:7 / 7, names = FALSE), max(v) + 1:3))
additive <- function(name, outcome, fitter, ...) {
  formula <- as.formula(paste(outcome, '~ s(x, bs = "bs", k = 10) + s(z, bs = "bs", k = 10) + g'))
  fit <- fitter(formula, data = d, knots = knots, control = gam.control(epsilon = 1e-10), ...)
  found <- predict(fit, d[1:12, ], se.fit = TRUE)
  entry(name, fit = found$fit, se = found$se.fit, edf = summary(fit)$edf, deviance = deviance(fit))
}

multinomial <- function(name, ...) {
  fit <- glmnet(as.matrix(d[c("x", "z", "y", "cost")]), d$g, "multinomial", lambda = c(0.05, 0.01, 0.001), thresh = 1e-22, maxit = 1e8, ...)
  entry(name, chances = t(predict(fit, as.matrix(d[1:5, c("x", "z", "y", "cost")]), type = "response")[, , 3]),
        coefficients = sapply(coef(fit), function(lines) lines[, 3]), deviance = deviance(fit))
}

huber <- MASS::rlm(cost ~ x + z + g, d, scale.est = "Huber", k2 = 1.345, acc = 1e-14, maxit = 1000)
cases <- c(
  additive("gaussian", "wavy", gam, method = "REML"),
  additive("binomial", "wavy > 0", bam, method = "fREML", family = binomial),
  multinomial("multinomial lasso"),
  multinomial("multinomial net", alpha = 0.5),
  entry("huber", coefficients = coef(huber), scale = huber$s)
)
writeLines(sprintf("{%s}", paste(cases, collapse = ",\n")), "models.json")
