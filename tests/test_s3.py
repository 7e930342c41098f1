"""Against an S3 server on loopback, with explicit keys and endpoint, so that nothing looks elsewhere for them."""

import gzip
import io
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import boto3
import polars as pl
import pytest

import steelyard as sy
from steelyard.sources import s3
from tests.support import Killed, assert_same_table, counting_reads, make_frame

KEY, SECRET, TOKEN = "AKIATESTKEYOFTHISSUITE", "secret-of-this-suite", "token-of-this-suite"
FORMULA = "y ~ x + g"


@pytest.fixture(scope="module")
def put():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": TOKEN}
    settings |= {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(["REGION", "DEFAULT_REGION"], "us-east-1")
    settings |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.devnull)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while True:
                with socket.socket() as knock:
                    if not knock.connect_ex(("127.0.0.1", port)):
                        break
                assert server.poll() is None
                time.sleep(0.05)
            client = boto3.Session().client("s3")
            client.create_bucket(Bucket="data")

            def put(key, frame, write=pl.DataFrame.write_parquet, **options):
                write(frame, file := io.BytesIO(), **options)
                client.put_object(Bucket="data", Key=key, Body=file.getvalue())
                return f"s3://data/{key}"

            yield put
        finally:
            server.kill()
            server.wait()


WRITERS = {
    "a b.parquet": pl.DataFrame.write_parquet,
    "a.arrow": pl.DataFrame.write_ipc,
    "a.csv": pl.DataFrame.write_csv,
    "a.csv.gz": lambda frame, file: file.write(gzip.compress(frame.write_csv().encode())),
    "a.jsonl": pl.DataFrame.write_ndjson,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format(put, frame, name):
    assert_same_table(sy.fit(FORMULA, put(f"formats/{name}", frame, WRITERS[name])), sy.fit(FORMULA, frame))


def test_folders_globs_and_partitions(put, frame):
    for (level,), part in frame.partition_by("g", as_dict=True, include_key=False).items():
        put(f"hive/g={level}/part-0.parquet", part)
    put("hive/_temporary/part-0.parquet", frame)
    put("hive/_SUCCESS", frame)
    for pattern in ("hive", "hive/", "hive/*/*.parquet", "hive/**/part-?.parquet", "hive/g=[a-d]", "hiv*"):
        assert_same_table(sy.fit(FORMULA, f"s3://data/{pattern}"), sy.fit(FORMULA, frame))
    assert sy.scan("s3://data/hive/g=[ab]/*").collect().height == frame["g"].is_in(["a", "b"]).sum()


def test_patterns_match_as_they_do_on_disk(put, frame, tmp_path):
    for key in ("mix/a.csv", "mix/b.txt", "mix/c/d.csv", "mix/c/e.txt", "mix/_f/g.csv"):
        put(key, frame[:10], pl.DataFrame.write_csv)
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        frame[:10].write_csv(tmp_path / key)
    for pattern in ("mix", "mix/*", "mix/*.txt", "mix/**", "mix/**/*.csv", "m*/c/*"):
        there, here = (sy.scan(f"{root}/{pattern}").collect().height for root in ("s3://data", tmp_path))
        assert there == here, pattern
    put("mix/no ending", frame)
    with pytest.raises(sy.SteelyardError, match="Cannot tell the format"):
        sy.scan("s3://data/mix/*")


def test_workers_read_it_themselves_and_a_sample_reads_less(put):
    frame = make_frame(300_000).select("x", "y", "g")
    address = put("large.parquet", frame, row_group_size=10_000)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_table(sy.fit(FORMULA, address, executor=pool), sy.fit(FORMULA, frame), 1e-10)
    early = sy.estimate("mean(y)", address, margin=0.1)
    assert early.share_read < 0.5 and early.table()["estimate"][0] == pytest.approx(frame["y"].mean(), abs=0.03)


def test_an_object_that_changes(put, frame):
    data = sy.scan(put("changing.parquet", frame))
    put("changing.parquet", frame[1:])
    with pytest.raises(sy.SteelyardError, match=r"s3://data/changing\.parquet changed"):
        sy.fit(FORMULA, data)


def test_credentials_reach_no_file_and_no_message(put, frame, tmp_path):
    address = put("kept.parquet", frame)
    fit = sy.fit(FORMULA, address)
    fit.save(tmp_path / "fit.sy")
    with counting_reads(kill_at=2), pytest.raises(Killed):
        sy.fit(FORMULA, address, checkpoint=tmp_path, memory_limit="1MB")
    texts = [repr(fit), repr(sy.scan(address)), *(path.read_text("latin-1") for path in tmp_path.iterdir())]
    cases = {
        "s3://data/absent.parquet": "no data files",
        "s3://absent/a.parquet": "no data files",
        put("bad.parquet", frame, pl.DataFrame.write_csv): "Cannot read s3://data/bad.parquet",
        f"s3://{KEY}:{SECRET}@data/kept.parquet": "no keys or options",
        f"s3://data/kept.parquet?token={TOKEN}": "no keys or options",
        f"s3://data/kept.parquet?key={SECRET}/more/of/it": "no keys or options",
        f"https://{KEY}:{SECRET}@127.0.0.1/a.parquet": "not https://",
    }
    for pattern, message in cases.items():
        with pytest.raises(sy.SteelyardError, match=message) as caught:
            sy.fit(FORMULA, pattern)
        texts.append(f"{caught.value} {caught.value.__cause__}")
    texts.append(str(s3.failure(address, OSError(f"denied to {KEY} with {TOKEN}: <Signed>{SECRET}</Signed>"))))
    assert not any(secret in text for text in texts for secret in (KEY, SECRET, TOKEN))


def test_nothing_is_written_there(frame):
    with pytest.raises(sy.SteelyardError, match="Only local files can be written"):
        sy.scan(frame).write("s3://data/out.parquet")
