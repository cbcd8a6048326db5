"""The manual's benchmark tables, and the command that generates them."""

import json
import shutil
from dataclasses import replace

import pytest

from benchmarks import update_docs
from benchmarks.__main__ import main as run_benchmarks
from benchmarks.harness.results import Cell, Results, Row
from benchmarks.reports.doc_tables import format_doc_tables
from benchmarks.update_docs import PAGES, REGION, RESULTS_FILE, ROOT, replace_tables


def read_text(path):
    return path.read_text(encoding="utf-8")


def read_files(root):
    return {name: read_text(root / name) for name in (*PAGES, RESULTS_FILE)}


@pytest.fixture
def published():
    return Results.load(ROOT / RESULTS_FILE)


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in (*PAGES, RESULTS_FILE):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_page_agrees_with_the_committed_results(page, published):
    text = read_text(ROOT / page)
    expected = replace_tables(text, format_doc_tables(published))
    assert text == expected, "run `python -m benchmarks.update_docs`"


def test_each_table_appears_exactly_once(published):
    names = [match[2] for page in PAGES for match in REGION.finditer(read_text(ROOT / page))]
    assert sorted(names) == sorted(format_doc_tables(published))


def test_new_runs_are_merged_and_replace_the_committed_results(checkout, published):
    cells = {"cuda": Cell("ours", "ok", 10.0), "fa3": Cell("paged", "ok", 30.0)}
    random_row = Row("random-0", "random", "graph", 1, 0, cells=cells, traits=["decode"])
    suite_rows = [row for row in published.rows if not row.suite.startswith("random")]
    paths = [checkout / "suites.json", checkout / "random.json"]
    Results(published.machine, "first", suite_rows).save(paths[0])
    Results(published.machine, "second", [random_row]).save(paths[1])

    update_docs.main([str(path) for path in paths], checkout)

    files = read_files(checkout)
    assert "| 1 random workloads: geometric mean, minimum | 3.00, 3.00 |" in files["README.md"]
    assert "| random-0 | 30.0 fa3 | 10.0 | **3.00** |" in files["docs/benchmarks.md"]
    expected = Results(published.machine, "first; second", [*suite_rows, random_row])
    assert Results.load(checkout / RESULTS_FILE) == expected


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["absent"], "absent.json contains no results"),
        (["incomplete"], "no rows of suite 'main' with interface 'host'"),
        (["incomplete", "other"], "the runs must have one machine"),
    ],
)
def test_invalid_input_changes_no_file(file_names, message, checkout, published, capsys):
    rows = [row for row in published.rows if row.interface != "host"]
    incomplete = replace(published, rows=rows, note="")
    incomplete.save(checkout / "incomplete.json")
    replace(incomplete, machine={"device": "other"}).save(checkout / "other.json")
    expected = read_files(checkout)
    with pytest.raises(SystemExit):
        update_docs.main([str(checkout / f"{name}.json") for name in file_names], checkout)
    assert message in capsys.readouterr().err
    assert read_files(checkout) == expected


def test_a_published_ratio_is_dropped_with_its_baseline():
    cells = {
        "cuda": Cell("ours", "ok", 10.0, ratio=2.01),
        "fast": Cell("paged", "ok", 20.0),
        "slow": Cell("paged", "ok", 40.0),
    }
    row = Row("decode", "main", "graph", 1, 0, cells=cells)
    row.retain_cells(["cuda", "fast", "slow"])
    assert row.compute_ratios() == {"cuda": 2.01}
    row.retain_cells(["cuda", "slow"])
    assert row.compute_ratios() == {"cuda": 4.0}


def test_a_measured_run_is_saved_with_the_keys_of_0_3_0(tmp_path):
    cell = {"role": "ours", "status": "ok", "us": 1.0, "error": 0.0, "message": ""}
    row = {"workload": "decode", "suite": "main", "interface": "graph", "bytes": 1, "flops": 0}
    row.update(floor_us=None, cells={"cuda": cell}, shape="", traits=[])
    expected = {"machine": {}, "command": "", "rows": [row]}
    path = tmp_path / "run.json"
    path.write_text(json.dumps(expected))
    Results.load(path).save(path)
    assert json.loads(path.read_text()) == expected


def test_the_committed_results_can_be_redrawn(tmp_path, published):
    arguments = ["--redraw", str(ROOT / RESULTS_FILE), "--no-plot", "-o", str(tmp_path / "report")]
    assert run_benchmarks(arguments) == 0
    assert format_doc_tables(published)["attention"] in (tmp_path / "report.md").read_text()
