"""The same work on Ray, which stays on loopback and starts no dashboard."""

import os

import pytest
import torch

import lorafold
from lorafold.errors import InputError, OutputError
from lorafold.execution import cluster
from tests.support import plain

os.environ.update(cluster._PRIVATE)
ray = pytest.importorskip("ray")


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.slow
def test_local_ray_gives_the_same_bytes_and_listens_only_on_loopback(
    sharded, tmp_path, monkeypatch
):
    psutil, addresses = pytest.importorskip("psutil"), set()

    def look(*_):
        for child in psutil.Process().children(recursive=True) if not addresses else ():
            addresses.update(c.laddr.ip for c in child.net_connections() if c.status == "LISTEN")

    monkeypatch.chdir(tmp_path)
    here = lorafold.merge(**sharded, output="here")
    there = lorafold.merge(**sharded | {"base": "base"}, output="there", ray="local", progress=look)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
    assert there.rounding == here.rounding
    assert addresses
    assert all(address.endswith("127.0.0.1") for address in addresses), addresses
    assert not ray.is_initialized()


@pytest.fixture(scope="module")
def nodes():
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 2**27}
    with cluster._without_dashboard():
        own = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    yield own, own.add_node(**small)
    own.shutdown()


@pytest.mark.slow
def test_verify_extract_and_errors_are_as_they_are_locally(nodes, sharded, tmp_path):
    ray.init(nodes[0].address, log_to_driver=False)
    try:
        base, adapter = sharded["base"], sharded["adapters"]
        merged = lorafold.merge(**sharded, output=tmp_path / "merged").output
        assert lorafold.verify(merged, base, adapter, ray="auto") == lorafold.verify(
            merged, base, adapter
        )
        for name, where in (("here", None), ("there", "auto")):
            lorafold.extract(base, merged, tmp_path / name, max_error=0.5, ray=where)
        assert contents(tmp_path / "there") == contents(tmp_path / "here")

        pairs = {
            "layers.3.proj": tuple(t * torch.nan for t in plain.factors(["x"], (256, 512))["x"])
        }
        with pytest.raises(InputError, match="NaN"):
            lorafold.merge(
                base, plain.save_peft(tmp_path / "nan", pairs), tmp_path / "o", ray="auto"
            )
        assert not list(tmp_path.glob(".*"))
        with pytest.raises(OutputError, match="storage that all nodes share"):
            cluster.Cluster(ray, None).require_shared({tmp_path / "only here": 1})
    finally:
        ray.shutdown()


@pytest.mark.slow
def test_two_nodes_finish_after_losing_one(nodes, sharded, tmp_path):
    (own, worker), lost = nodes, []

    def lose_it(stage, done, total):
        if done and not lost:
            lost.append(own.remove_node(worker, allow_graceful=False))

    lorafold.merge(**sharded, output=tmp_path / "here")
    lorafold.merge(**sharded, output=tmp_path / "there", ray=own.address, progress=lose_it)
    assert lost
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
