"""`keyfold demo` and `keyfold run`."""

import subprocess
import sys

import pytest

import keyfold as kf
from keyfold.cli import demo
from keyfold.cli.main import main


@pytest.fixture
def library(tmp_path):
    (tmp_path / "test").mkdir()
    texts = {"a.py": "spam = Spam(eggs)", "b.py": "", "c.py": "unabridged spam", "test/d.py": "left out"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_demo_shows_plans_findings_and_times(library, capsys):
    assert demo.run(library) == 0
    shown = capsys.readouterr().out
    for part in ("5 words in 3 files", "most common: spam 3", "has 10 letters, in c.py"):
        assert part in shown
    assert shown.count("plan:") == shown.count("checked: right") == shown.count("as fast") == 3


def test_the_demo_notices_a_wrong_result(library, monkeypatch, capsys):
    aggregate = kf.aggregate

    def doubled(*args, **kwargs):
        return 2 * aggregate(*args, **kwargs)

    doubled.__module__ = aggregate.__module__
    monkeypatch.setattr(kf, "aggregate", doubled)
    assert demo.run(library) == 1
    assert capsys.readouterr().out.count("WRONG") == 2


def test_the_command_imports_no_optional_package():
    code = "import sys, keyfold.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "rich", "dask", "matplotlib", "ml_dtypes"} & set(loaded.split())


@pytest.mark.parametrize(
    "words",
    [["train.py", "--help", "-m", "1"], ["-m", "a.b", "--exact"], ["--exact", "train.py", "--", "-x"]],
)
def test_run_hands_every_argument_to_the_program(monkeypatch, tmp_path, words):
    calls = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    monkeypatch.setattr("os.execve", lambda *args: calls.append(args))
    monkeypatch.setattr(sys, "argv", ["keyfold/__main__.py", "run", *words])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-X", "dev", "-um", "keyfold", "run", *words])
    main(["run", *words])
    ((_, command, environment),) = calls
    exact = words[0] == "--exact"
    assert command == [sys.executable, "-X", "dev", "-u", *words[exact:]]
    assert environment["KEYFOLD_RUN"].endswith("exact") is exact


def test_run_names_a_missing_script():
    with pytest.raises(SystemExit, match="there is no script 'absent'"):
        main(["run", "absent"])
