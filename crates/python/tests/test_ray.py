"""A Ray cluster of two nodes on loopback. One claims a GPU that it does not have."""

import os
import signal
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import ray
import surefoot
import surefoot.ray
from conftest import ENCODERS
from ray.cluster_utils import Cluster

EMBEDDER = ENCODERS / "bert_mean"
ROWS = 6000


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata services where it is, even with its statistics off.
        home = tmp_path_factory.mktemp("home")
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # A node has room for one actor, and for a task that reads.
        node = {"num_cpus": 3, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node, num_gpus=1)
        ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield
        ray.shutdown()
        cluster.shutdown()


def workers():
    """The process and the node of each of the job's actors."""
    actors = ray._private.state.actors().values()
    alive = [it for it in actors if it["State"] == "ALIVE" and "_Worker" in it["ActorClassName"]]
    return {it["Pid"]: it["Address"]["NodeID"] for it in alive}


def test_a_parquet_job_loses_and_doubles_no_row_when_a_worker_is_killed(tmp_path: Path):
    words = np.random.default_rng(0).choice(["the", "cat", "dog", "sat", "a", "mat"], (ROWS, 12))
    texts = [" ".join(row) for row in words[:-1]] + [None]
    table = pyarrow.table({"id": range(ROWS), "text": texts})
    for first in range(0, ROWS, 100):
        pyarrow.parquet.write_table(table.slice(first, 100), tmp_path / f"{first}.parquet")
    rows = ray.data.read_parquet(str(tmp_path))
    job = surefoot.ray.embed(rows, EMBEDDER, device="cpu", actors=2, num_cpus=2, batch_size=100)

    batches, killed = [], None
    for batch in job.iter_batches(batch_size=100, prefetch_batches=0):
        batches.append(batch)
        if not killed and len(set(workers().values())) == 2:
            killed = min(workers()), len(batches)
            os.kill(killed[0], signal.SIGKILL)
    assert killed and killed[1] < 30
    ids = np.concatenate([batch["id"] for batch in batches])
    assert sorted(ids) == list(range(ROWS))
    expected = surefoot.load(EMBEDDER, "cpu").embed(text or "" for text in texts)
    found = np.concatenate([np.stack(batch["embedding"]) for batch in batches])
    np.testing.assert_allclose(found, expected[ids], atol=1e-5)


def test_replies_are_those_of_one_process(tiny):
    rows = ray.data.from_items([{"prompt": text} for text in "abc"])
    replies = {
        it["prompt"]: it["reply"]
        for it in surefoot.ray.generate(rows, tiny, device="cpu", max_tokens=9).take_all()
    }
    assert [replies[text] for text in "abc"] == [
        it.text for it in surefoot.load(tiny, "cpu").generate(list("abc"), max_tokens=9)
    ]


def test_a_worker_without_its_gpu_fails():
    rows = ray.data.from_items([{"text": "a"}])
    with pytest.raises(Exception, match="DeviceError: cannot use cuda"):
        surefoot.ray.embed(rows, EMBEDDER).take_all()
    with pytest.raises(surefoot.UsageError, match="auto"):
        surefoot.ray.embed(rows, EMBEDDER, device="auto")
