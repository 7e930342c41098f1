import io
import json
import os
import signal
import subprocess
import sys
import time

import polars as pl
import pytest

import steelyard as sy
from tests.support import FLIGHTS, make_frame

COMMAND = [sys.executable, "-m", "steelyard"]
FORMULA = "arr_delay ~ dep_delay + distance + carrier"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def run(*arguments, status=0):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def test_the_printout_says_what_was_done():
    text = run("fit", FORMULA, FLIGHTS, "--cluster", "dest", "--test", "dep_delay = 1").stdout
    for phrase in ("327,346 of 336,776 rows; 9,430 lack arr_delay", "clustered by dest (104 clusters", "carrier = 9E"):
        assert phrase in text
    assert "Wald test: dep_delay = 1" in text


def test_simulate_fit_and_predict_match_python(tmp_path):
    data, model, out = tmp_path / "data.csv", tmp_path / "fit.sy", tmp_path / "out.parquet"
    run("simulate", "poisson", data, "--rows", "7e4", "--columns", "2", "--factors", "3,4")
    options = ["--family", "poisson", "--where", "x1 < 2", "--exp", "--confidence", "0.9", "--inference", "robust"]
    printed = json.loads(run("fit", "y ~ .", data, *options, "--json", "--save", model).stdout)
    source = sy.simulate("poisson", rows=70_000, columns=2, factors=[3, 4])
    fit = sy.fit("y ~ .", source, family="poisson", where="x1 < 2", confidence=0.9, inference="robust")
    assert (printed["rows_used"], printed["notes"]) == (fit.rows_used, fit.notes)
    assert printed["table"] == [pytest.approx(row) for row in fit.table(exp=True).to_dicts()]

    expected = sy.load(model).predict(data, interval="mean")
    assert pl.read_csv(io.StringIO(run("predict", model, data, "--interval", "mean").stdout)).equals(expected)
    printed = json.loads(run("predict", model, data, "--interval", "mean", "--json").stdout)
    assert printed["rows_used"] == 70_000 and pl.DataFrame(printed["table"]).equals(expected)
    assert "70,000 rows" in run("predict", model, data, "--interval", "mean", "-o", out).stdout
    assert pl.read_parquet(out).equals(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "arr_delay ~ distanse", FLIGHTS], "Did you mean 'distance'"),
        (["fit", FORMULA, FLIGHTS.with_name("flight.parquet")], "Did you mean 'flights.parquet'"),
        (["fit", FORMULA, FLIGHTS, "--family", "poisson"], "must be at least zero"),
        (["fit", FORMULA, FLIGHTS, "--clustr", "dest"], "--cluster"),
        (["fit", FORMULA, FLIGHTS, "--cluster", "dest", "--cluster=origin"], "only once"),
        (["fit", FORMULA, FLIGHTS, "--cluster", "month + day"], "one variable"),
        (["fit", FORMULA, FLIGHTS, "--where", "month > 6", "--where", "month < 3"], "meets the where condition"),
        (["predict", FLIGHTS, FLIGHTS], "not a saved steelyard model"),
        (["simulate", "linear"], "Name one file"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(arguments, message):
    result = run(*arguments, status=2)
    assert message in result.stderr and "Traceback" not in result.stderr and not result.stdout


def test_a_late_error_prints_no_predictions(tmp_path):
    frame = make_frame(200_000)
    sy.fit("y ~ g", frame).save(tmp_path / "fit.sy")
    pl.concat([frame, frame.head(1).with_columns(g=pl.lit("new"))]).write_parquet(tmp_path / "new.parquet")
    assert not run("predict", tmp_path / "fit.sy", tmp_path / "new.parquet", status=2).stdout


def test_help_loads_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "fit" in result.stdout and "numpy" not in result.stderr and "polars" not in result.stderr


@posix_only
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("job", ["fit", "simulate"])
def test_stopping_leaves_nothing_behind(tmp_path, scratch, stop, job):
    make_frame(200_000).write_csv(tmp_path / "a.csv")
    arguments = {
        "fit": ["fit", "y ~ x + g", *[tmp_path / "a.csv"] * 200, "--memory-limit", "1MB"],
        "simulate": ["simulate", "linear", scratch / "big.parquet", "--rows", "1e9", "--columns", "1"],
    }[job]
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        # Python first tries the folder with a file of its own, whose name has eight letters.
        while process.poll() is None and not any(path.is_file() for path in scratch.rglob("?" * 9 + "*")):
            time.sleep(0.02)
        process.send_signal(stop)
        out, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + stop
    assert not out and "Traceback" not in errors and not list(scratch.iterdir())


@posix_only
def test_progress_shows_on_a_terminal_only(monkeypatch, capfd, frame):
    from steelyard.engine import progress

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    sy.fit("y ~ x", frame)
    assert "Fitting" not in "".join(capfd.readouterr())
    ours, theirs = os.openpty()
    with os.fdopen(theirs, "w") as terminal, os.fdopen(ours, "rb", 0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        sy.fit("y ~ x", frame)
        monkeypatch.undo()
        assert b"Fitting, pass" in screen.read(4096)


def test_estimate_matches_python(tmp_path):
    options = [
        "--by",
        "origin",
        "--by",
        "date(time_hour) > '2013-07-01'",
        "--cluster",
        "tailnum",
        "--where",
        "hour > 6",
    ]
    options += ["--also", "late = mean(arr_delay >= 15)", "--contrast", "JFK,true", "EWR,false", "--ratio"]
    printed = json.loads(run("estimate", "median(air_time)", FLIGHTS, *options, "--json").stdout)
    statistics = {"median(air_time)": "median(air_time)", "late": "mean(arr_delay >= 15)"}
    result = sy.estimate(statistics, FLIGHTS, by=options[1:4:2], cluster="tailnum", where="hour > 6")
    assert (printed["rows_used"], printed["notes"]) == (result.rows_used, result.notes)
    assert printed["table"] == result.table().to_dicts()
    assert printed["contrasts"] == result.contrast(("JFK", True), ("EWR", False), ratio=True).table().to_dicts()

    table, image = tmp_path / "table.parquet", tmp_path / "plot.pdf"
    text = run("estimate", "median(air_time)", FLIGHTS, *options, "-o", table, "--plot", image).stdout
    assert pl.read_parquet(table).equals(result.table()) and image.read_bytes().startswith(b"%PDF")
    assert "clustered by tailnum" in text and "JFK, True / EWR, False: late" in text
    for mistake in (["-o", FLIGHTS], ["--plot", tmp_path / "a.txt"], ["--ratio"], ["--contrast", "a", "b"]):
        result = run("estimate", "mean(distance)", FLIGHTS, *mistake, status=2)
        assert not result.stdout and len([line for line in result.stderr.splitlines() if "compiling" not in line]) == 1
