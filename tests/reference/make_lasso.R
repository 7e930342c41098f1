# Writes lasso.json from data.csv. Run from this folder: Rscript make_lasso.R
library(glmnet)

d <- read.csv("data.csv")
x <- model.matrix(~ x * g + z, d)[, -1]
colnames(x) <- sub("g([bcd])", "g[T.\\1]", colnames(x))
penalties <- c(0.2, 0.05, 0.01, 0.001)
numbers <- function(values) paste0("[", paste(sprintf("%.17g", values), collapse = ", "), "]")

path <- function(name, y, ...) {
  fit <- glmnet(x, y, lambda = penalties, thresh = 1e-24, maxit = 1e8, ...)
  lines <- sprintf('"%s": %s', c("Intercept", colnames(x)), apply(as.matrix(coef(fit)), 1, numbers))
  sprintf('"%s": {"largest": %.17g, "deviance": %s,\n  "path": {%s}}', name, glmnet(x, y, thresh = 1e-24, nlambda = 5, ...)$lambda[1],
          numbers(deviance(fit)), paste(lines, collapse = ",\n    "))
}

glmnet.control(epsnr = 1e-14, mxitnr = 1000)
cases <- c(
  path("lasso", d$y),
  path("elastic net", d$y, alpha = 0.4),
  path("ridge", d$y, alpha = 0),
  path("raw", d$y, standardize = FALSE),
  path("free", d$y, penalty.factor = as.numeric(!grepl("^g", colnames(x)))),
  path("weighted", d$y, weights = d$years),
  path("logistic", d$event, family = "binomial"),
  path("logistic net", d$event, family = "binomial", alpha = 0.4),
  path("poisson", d$count, family = "poisson", offset = log(d$years)),
  path("probit", d$event, family = binomial("probit")),
  path("gamma", d$cost, family = Gamma("log"))
)
writeLines(sprintf('{"penalties": %s,\n%s}', numbers(penalties), paste(cases, collapse = ",\n")), "lasso.json")
