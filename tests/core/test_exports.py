import pytest

from common.core.files import exporting, write_atomically
from tests.jobs import contents


def export(place, files, names=None):
    with exporting(place, names) as folder:
        for name, text in files.items():
            write_atomically(folder / name, text.encode())


def tree(root):
    return {str(path.relative_to(root)): data.decode() for path, data in contents(root).items()}


def test_an_export_joins_what_it_agrees_with_and_sets_the_rest_aside(tmp_path):
    for files in ({"a": "1"}, {"a": "1", "b": "1"}, {"a": "2"}, {"a": "3"}, {}):
        export(tmp_path / "out", files)
    assert tree(tmp_path) == {"out.1/a": "1", "out.1/b": "1", "out.2/a": "2", "out/a": "3"}


def test_an_interrupted_export_changes_nothing(tmp_path):
    export(tmp_path / "out", {"a": "1"})
    with pytest.raises(KeyboardInterrupt), exporting(tmp_path / "out") as folder:
        write_atomically(folder / "a", b"2")
        raise KeyboardInterrupt
    assert tree(tmp_path) == {"out/a": "1"} and len(list(tmp_path.iterdir())) == 1


def test_a_users_own_files_stay_and_no_stale_figure_does(tmp_path):
    names = "table", "figure"
    export(tmp_path / "paper", {"table": "1", "figure": "1"}, names)
    export(tmp_path / "paper", {"table": "1"}, names)
    (tmp_path / "paper/mine").write_text("text")
    export(tmp_path / "paper", {"table": "2"}, names)
    earlier = {"paper.1/table": "1", "paper.1/figure": "1", "paper/paper.1/table": "1"}
    assert tree(tmp_path) == earlier | {"paper/table": "2", "paper/mine": "text"}


def test_a_linked_folder_stays_linked(tmp_path):
    (tmp_path / "disk/out").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/out")
    export(tmp_path / "link", {"a": "1"})
    export(tmp_path / "link", {"a": "2"})
    assert tree(tmp_path / "disk") == {"out.1/a": "1", "out/a": "2"} and (tmp_path / "link").is_symlink()
