"""Lines of the reports that help a reader to the next step."""

from safetensors.torch import save_file

from tests.support.single_files import adapter


def test_verify_says_how_to_give_a_forgotten_strength(job, cli):
    assert cli("merge", job.base, f"{job.adapter}:0.5", "-o", job.out).status == 0
    assert "ADAPTER:0.8" in cli("verify", job.out, job.base, job.adapter).out


def test_inspect_shows_indented_metadata_on_one_line(cli, tmp_path):
    save_file(adapter(), path := tmp_path / "a.safetensors", {"notes": '{\n  "seed": 1\n}'})
    assert 'notes: { "seed": 1 }' in cli("inspect", path).out
