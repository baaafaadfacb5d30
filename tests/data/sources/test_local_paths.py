import shutil

from tests.support.data import write_files


def test_the_path_of_a_local_file_is_the_same_from_the_cache_as_after_a_move(preprocess, tmp_path):
    write_files(tmp_path / "old", {"data/cats/1.png": "1"})
    preprocess.folder = tmp_path / "old"
    preprocess(source="data", format="bytes")
    preprocess.folder = shutil.move(tmp_path / "old", tmp_path / "new")
    write_files(tmp_path / "new", {"data/dogs/2.png": "2"})

    result = preprocess(source="data", format="bytes")

    assert result["files_reused"] == 1
    assert preprocess.frame(result).path.tolist() == ["./data/cats/1.png", "./data/dogs/2.png"]
