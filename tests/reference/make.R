# Writes answers.json from data.csv. Run from this folder: Rscript make.R
library(sandwich)
library(splines)

if (!file.exists("data.csv")) {
  set.seed(1)
  n <- 400
  d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n, 1, 5), 3), g = sample(letters[1:4], n, TRUE),
                  site = sample(12, n, TRUE, prob = (1:12)^1.5), years = round(runif(n, 0.2, 2), 2),
                  trials = sample(3:12, n, TRUE))
  eta <- 0.5 * d$x - 0.2 * d$z + 0.3 * as.integer(factor(d$g)) + rnorm(12, 0, 0.2)[d$site]
  d$y <- round(eta + rnorm(n), 4)
  d$event <- rbinom(n, 1, plogis(eta))
  d$hits <- rbinom(n, d$trials, plogis(eta))
  d$count <- rnbinom(n, size = 2, mu = d$years * exp(eta))
  d$cost <- round(rgamma(n, 4, 4 / exp(eta / 3)), 4)
  d$loss <- round(rgamma(n, 2 * d$count), 4)
  write.csv(d, "data.csv", row.names = FALSE, quote = FALSE)
}
d <- read.csv("data.csv")
tight <- glm.control(epsilon = 1e-15, maxit = 200)

# Fisher scoring stops early on the deviance, so restart it until the coefficients settle.
settle <- function(fit) {
  for (i in 1:30) fit <- update(fit, start = coef(fit), data = d)
  fit
}
describe <- function(fit, formula, ...) {
  predicted <- predict(fit, head(d, 5), se.fit = TRUE)
  list(formula = formula, options = list(...), coef = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit)))),
       hc1 = unname(sqrt(diag(vcovHC(fit, "HC1")))), cr1 = unname(sqrt(diag(vcovCL(fit, d$site, type = "HC1")))),
       deviance = deviance(fit), null_deviance = fit$null.deviance, aic = AIC(fit), bic = BIC(fit),
       link = unname(predicted$fit), link_se = unname(predicted$se.fit), theta = fit$theta)
}
tweedie <- statmod::tweedie(1.4, 0)

models <- list(
  probit = describe(settle(glm(event ~ x + z + g, binomial("probit"), d)), "event ~ x + z + g",
                    family = "binomial", link = "probit"),
  cloglog = describe(settle(glm(event ~ x + g + offset(log(years)), binomial("cloglog"), d)), "event ~ x + g",
                     family = "binomial", link = "cloglog", exposure = "years"),
  proportions = describe(settle(glm(hits / trials ~ x + g, binomial, d, weights = trials)), "hits / trials ~ x + g",
                         family = "binomial", precision_weights = "trials"),
  poisson = describe(settle(glm(count ~ x * g + offset(log(years)), poisson, d)), "count ~ x * g",
                     family = "poisson", exposure = "years"),
  gamma_inverse = describe(settle(glm(cost ~ x + g, Gamma, d)), "cost ~ x + g", family = "gamma", link = "inverse"),
  gamma_weighted = describe(settle(glm(cost ~ x + g, Gamma("log"), d, weights = trials)), "cost ~ x + g",
                            family = "gamma", precision_weights = "trials"),
  gaussian_log = describe(settle(glm(cost ~ x + g, gaussian("log"), d)), "cost ~ x + g", link = "log"),
  tweedie = describe(settle(glm(loss ~ x + z + offset(log(years)), tweedie, d)), "loss ~ x + z",
                     family = "tweedie", power = 1.4, exposure = "years"),
  negative_binomial = describe(MASS::glm.nb(count ~ x + g + offset(log(years)), d, control = tight), "count ~ x + g",
                               family = "negative_binomial", exposure = "years"),
  curves = describe(glm(y ~ poly(x, 3) + bs(z, df = 6), gaussian, d), "y ~ poly(x, 3) + bs(z, df=6)"),
  no_intercept = describe(glm(y ~ 0 + x + z, gaussian, d), "y ~ 0 + x + z")
)

linear <- lm(y ~ x + z + g, d)
jackknife <- clubSandwich::coef_test(linear, "CR3", cluster = d$site, test = "Satterthwaite")
table <- anova(lm(y ~ x + z, d), linear)
jsonlite::write_json(
  list(made_with = c(R.version.string, sapply(c("sandwich", "clubSandwich", "MASS", "statmod"),
                                              function(name) paste(name, packageVersion(name)))),
       models = models, hc2 = unname(sqrt(diag(vcovHC(linear, "HC2")))), cr3 = jackknife$SE, cr3_df = jackknife$df,
       anova_f = table$F[2], anova_p = table$`Pr(>F)`[2],
       prediction = unname(predict(linear, head(d, 5), interval = "prediction"))),
  "answers.json", digits = NA, auto_unbox = TRUE, null = "null", na = "null", pretty = TRUE)
