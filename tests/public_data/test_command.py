"""The command that builds the public test data, against a loopback server with generated files."""

import gzip
import hashlib
import socket
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BytesIO
from threading import Thread

import av
import numpy as np
import pytest
import scipy.io
from typer.testing import CliRunner

from tests.public_data.command import create_app
from tests.public_data.converters import convert_actions, convert_retinotopy, copy_files
from tests.public_data.manifest import DATA_SETS
from tests.public_data.sources import DataSet, Downloader, Package, Repository, Source, SourceFile

COMMIT = "0" * 40


class Mirror:
    def __init__(self, root_directory, base_url):
        self.base_url = base_url
        self.directory = root_directory / "owner" / "repository" / COMMIT
        self.directory.mkdir(parents=True)

    def publish_data_set(self, name, contents, convert=copy_files):
        files = {}
        for file_name, content in contents.items():
            (self.directory / file_name).write_bytes(content)
            files[file_name] = SourceFile(file_name, hashlib.sha256(content).hexdigest())
        origin = Repository("owner/repository", COMMIT)
        return DataSet(name, convert, [Source(origin, "Example et al.", "CC0", files)])


@pytest.fixture
def mirror(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Mirror(tmp_path / "mirror", f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_command(mirror, output_directory):
    def invoke_app(*data_sets, base_url=mirror.base_url):
        environment = {"CINEVOX_TEST_DATA": str(output_directory)}
        return CliRunner().invoke(create_app(data_sets), ["--mirror", base_url], env=environment)

    return invoke_app


def list_entries(directory):
    return sorted(path.name for path in directory.glob("*") if path.name != ".downloads")


def decode_video(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    luminance = np.stack([frame.to_ndarray(format="gray") for frame in frames])
    return luminance, [frame.time for frame in frames]


def test_data_set_is_created_and_credited_but_not_overwritten(
    mirror, run_command, output_directory
):
    data_set = mirror.publish_data_set("example", {"a.txt": b"first", "b.txt": b"second"})
    result = run_command(data_set)
    assert result.exit_code == 0
    assert "Example et al." in result.stdout
    assert "License: CC0" in result.stdout
    assert list_entries(output_directory) == ["example"]
    assert (output_directory / "example" / "a.txt").read_bytes() == b"first"
    assert (output_directory / "example" / "b.txt").read_bytes() == b"second"
    (output_directory / "example" / "a.txt").write_bytes(b"edited")
    assert run_command(data_set).exit_code == 0
    assert (output_directory / "example" / "a.txt").read_bytes() == b"edited"


def test_valid_cache_entry_is_reused_and_truncated_entry_is_replaced(
    mirror, run_command, output_directory
):
    data_set = mirror.publish_data_set("example", {"a.txt": b"first", "b.txt": b"second"})
    run_command(data_set)
    (mirror.directory / "a.txt").unlink()
    (output_directory / ".downloads" / hashlib.sha256(b"second").hexdigest()).write_bytes(b"sec")
    assert run_command(replace(data_set, name="rebuilt")).exit_code == 0
    assert (output_directory / "rebuilt" / "a.txt").read_bytes() == b"first"
    assert (output_directory / "rebuilt" / "b.txt").read_bytes() == b"second"


def test_checksum_mismatch_fails_only_its_data_set(mirror, run_command, output_directory):
    corrupt = mirror.publish_data_set("corrupt", {"a.txt": b"first", "b.txt": b"second"})
    valid = mirror.publish_data_set("valid", {"c.txt": b"third"})
    (mirror.directory / "b.txt").write_bytes(b"modified")
    result = run_command(corrupt, valid)
    assert result.exit_code == 1
    assert (
        f"{COMMIT}/b.txt: expected SHA-256 {hashlib.sha256(b'second').hexdigest()}, "
        f"got {hashlib.sha256(b'modified').hexdigest()}"
    ) in result.stderr
    assert "1 of 2 data sets failed: corrupt." in result.stderr
    assert list_entries(output_directory) == ["valid"]


def test_missing_file_and_unreachable_host_are_reported(mirror, run_command, output_directory):
    data_set = mirror.publish_data_set("example", {"a.txt": b"first"})
    (mirror.directory / "a.txt").unlink()
    result = run_command(data_set)
    assert result.exit_code == 1
    assert f"{COMMIT}/a.txt: HTTP status 404" in result.stderr
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Without listen(), connections fail.
        base_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        result = run_command(data_set, base_url=base_url)
    assert result.exit_code == 1
    assert f"Cannot download {base_url}/owner/repository/{COMMIT}/a.txt: Connect" in result.stderr
    assert list_entries(output_directory) == []


def test_failed_conversion_leaves_no_partial_directory(mirror, run_command, output_directory):
    # convert_retinotopy writes two files before it parses the table.
    contents = {"LICENSE": b"MIT", "both-halves.tsv.gz": b"not gzip"}
    result = run_command(mirror.publish_data_set("example", contents, convert_retinotopy))
    assert result.exit_code == 1
    assert "Not a gzipped file" in result.stderr
    assert list_entries(output_directory) == []


def test_installed_packages_contain_the_pinned_files(mirror, tmp_path):
    downloader = Downloader(mirror.base_url, tmp_path)
    sources = [source for data_set in DATA_SETS for source in data_set.sources]
    (source,) = (source for source in sources if isinstance(source.origin, Package))
    for file in source.files.values():
        assert hashlib.sha256(downloader.read_file(source.origin, file)).hexdigest() == file.sha256


def test_retinotopy_conversion_preserves_orientation_timing_and_responses(tmp_path):
    stimulus = np.zeros((4, 8, 6), np.float32)
    expected_frames = np.zeros((4, 24, 32))
    for index in range(4):
        stimulus[index, index, :2] = 9
        expected_frames[index, :8, 4 * index : 4 * index + 4] = 255
    np.savez(stimulus_file := BytesIO(), stimulus)
    table = gzip.compress(b"time\t0\t1\n0\t1.5\t2\n1\t3\t4\n2\t5\t6\n3\t7\t8\n")
    contents = {"stimulus.npz": stimulus_file.getvalue(), "both-halves.tsv.gz": table}
    convert_retinotopy(contents | {"LICENSE": b""}, tmp_path)
    assert np.load(tmp_path / "train.npy").tolist() == [[1.5, 2], [3, 4]]
    assert np.load(tmp_path / "test.npy").tolist() == [[5, 6], [7, 8]]
    for name, expected in (("train", expected_frames[:2]), ("test", expected_frames[2:])):
        frames, timestamps = decode_video(tmp_path / f"{name}.mp4")
        np.testing.assert_allclose(frames, expected, atol=16)
        assert timestamps == pytest.approx([0, 1.317])


def test_actions_conversion_distinguishes_repetitions_from_classes(tmp_path):
    masks = np.zeros((16, 32, 3), np.uint8)
    masks[:8, :, 1] = 1
    clip_names = ("lena_wave2", "lena_run2", "moshe_wave1")
    scipy.io.savemat(file := BytesIO(), {"original_masks": dict.fromkeys(clip_names, masks)})
    convert_actions({"masks.mat": file.getvalue()}, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {
        "classInd.txt": "1 run\n2 wave1\n3 wave2\n",
        "trainlist01.txt": "run/lena_run2.mp4 1\nwave2/lena_wave2.mp4 3\n",
        "testlist01.txt": "wave1/moshe_wave1.mp4\n",
    }
    frames, timestamps = decode_video(tmp_path / "run" / "lena_run2.mp4")
    assert np.array_equal(frames > 127, masks.transpose(2, 0, 1))
    assert timestamps == pytest.approx([0, 0.04, 0.08])
