"""`keyfold bench` as a user runs it, at a tiny scale."""

import csv
import json
import re
import statistics

import numpy as np
import pytest

import keyfold as kf
from keyfold.bench import cores, registry, workload
from keyfold.bench.inputs import Inputs
from keyfold.bench.settings import Settings
from keyfold.cli.main import main
from keyfold.core import settings

TINY = ["bench", "--quick", "--scale", "0.0005"]


@pytest.fixture(autouse=True)
def without_peers_that_compile(monkeypatch):
    installed = workload.is_installed
    monkeypatch.setattr(workload, "is_installed", lambda name: name != "numpy_groupies" and installed(name))


def test_a_run_reports_in_every_format(tmp_path, capsys):
    files = {
        option: tmp_path / f"run.{end}"
        for option, end in [("json", "json"), ("markdown", "md"), ("csv", "csv"), ("plot", "png")]
    }
    options = [text for option, path in files.items() for text in (f"--{option}", str(path))]
    chosen = (
        "256 bins int64|counts: 1000 bins hot float32|ows: .*x3 .*points.(, Groups)?$|Elements.*dim 1 sum"
    )
    assert main([*TINY, "--filter", chosen, *options]) == 0

    run = json.loads(files["json"].read_text())
    assert [case["family"] for case in run["cases"]] == list(registry.HEADLINE)
    for case in run["cases"]:
        ours = [each["seconds"] for each in case["timings"] if each["group"] == "keyfold"]
        peers = [each["seconds"] for each in case["timings"] if each["group"] != "keyfold"]
        assert len(ours) == 2
        assert case["floor"] == pytest.approx(case["moved_bytes"] / run["bandwidth"])
        assert case["ratio"] == pytest.approx(min(peers) / max(ours))
    headline = statistics.geometric_mean(case["ratio"] for case in run["cases"])
    assert run["summary"]["Headline"]["ratio"] == pytest.approx(headline)
    for text in (capsys.readouterr().out, files["markdown"].read_text()):
        for part in (
            "Headline",
            run["machine"]["name"],
            f"numpy {np.__version__}",
            "left out: numpy_groupies",
        ):
            assert part in text.replace("\\", "")
    lines = csv.DictReader(files["csv"].read_text(encoding="utf-8").splitlines())
    assert [line["case"] for line in lines] == [case["case"] for case in run["cases"]]
    assert files["plot"].read_bytes().startswith(b"\x89PNG")


def test_the_model_runs_every_task_and_deals_them_out(rng, set_threads):
    model, index = cores.Model(), rng.integers(100, size=2**21)
    set_threads(16)
    with settings.changed(team=model.team):
        assert np.array_equal(kf.bincount(index, length=100), np.bincount(index))
    assert model.saved > 0


def test_the_answers_of_graphs_are_right():
    assert (
        main([*TINY, "--scale", "0.01", "--filter", "5000 nodes x16.*backward|cores: group, 2.22 into 2.17"])
        == 0
    )


def test_a_wrong_result_of_keyfold_fails_the_run_and_earns_no_ratio(monkeypatch, tmp_path, capsys):
    bincount = kf.bincount
    monkeypatch.setattr(kf, "bincount", lambda *args, **kwargs: bincount(*args, **kwargs) + 1)
    assert main([*TINY, "--filter", "256 bins int64", "--json", str(tmp_path / "run.json")]) == 1
    assert "(wrong)" in capsys.readouterr().out
    assert json.loads((tmp_path / "run.json").read_text())["cases"][0]["ratio"] is None


def test_a_case_that_needs_an_absent_package_is_left_out(monkeypatch, capsys):
    monkeypatch.setattr(registry, "is_installed", lambda name: False)
    assert main([*TINY, "--filter", "^torch_scatter|expert combine.$"]) == 0
    assert "left out: ml_dtypes, torch, torch_scatter." in capsys.readouterr().out


@pytest.mark.parametrize(("shape", "cases"), [((2, 300), 2), ((3, 100), 1)])
def test_an_own_index(shape, cases, tmp_path, rng):
    np.save(tmp_path / "index.npy", rng.integers(0, 50, shape).astype(">i2"))
    options = ["--index", str(tmp_path / "index.npy"), "--json", str(tmp_path / "run.json")]
    assert main([*TINY, *options, "--filter", ": counts|index, forward$"]) == 0
    run = json.loads((tmp_path / "run.json").read_text())
    assert len(run["cases"]) == cases
    assert "entries=300, bins=50" in run["cases"][0]["workload"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--filter", "("], "not a regular expression"),
        (["--filter", "no such case"], "no case matches"),
        (["--scale", "0"], "not a positive number"),
        (["--threads", "0"], "number of threads"),
        (["--json", "absent/run.json"], "cannot write"),
        (["--plot", "run.txt"], "run.txt"),
        (["--index", "absent.npy"], "cannot read"),
        (["--index", "floats.npy"], "must hold integers"),
        (["--index", "negative.npy"], "must lie in"),
    ],
)
def test_bad_options_end_the_run_at_once(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("floats.npy", [0.5])
    np.save("negative.npy", [-1])
    with pytest.raises(SystemExit) as exit:
        main(["bench", *options])
    assert message in f"{exit.value} {capsys.readouterr().err}"


def test_listing_builds_nothing_and_has_the_sweep_only_on_request(monkeypatch, capsys):
    monkeypatch.delattr(Inputs, "_keep")
    for options, has_sweep in [
        ([], False),
        (["--filter", "rows"], False),
        (["--filter", "sweep|rows"], True),
    ]:
        main(["bench", "--list", *options])
        titles = capsys.readouterr().out.splitlines()
        assert len(set(titles)) == len(titles) > 50
        assert any(title.startswith("Sweep") for title in titles) == has_sweep


def test_npu_has_no_float64_cases(capsys):
    main(["bench", "--list", "--device", "npu", "--filter", "sweep|weighted"])
    titles = capsys.readouterr().out
    assert "float32" in titles and "float64" not in titles


def test_a_seed_moves_sizes_by_up_to_a_quarter_and_a_device_takes_four_times_the_entries():
    def sizes(**options):
        cases = registry.select(Settings(**options), re.compile("^Rows"))
        return np.array([(case.workload.entries, case.workload.size) for case in cases])

    moved = sizes(seed=3) / sizes()
    assert ((abs(moved - 1) <= 0.2501) & (moved != 1)).all()
    assert (sizes(device="cuda") == sizes() * [4, 1]).all()
