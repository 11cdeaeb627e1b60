import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from synthetic import write_store

import tbrnet
from tbrnet.decode.report.details import details_of
from tbrnet.decode.report.table import as_latex, as_markdown

NAMES = ["<script>document.title='run'</script>", "=1+1", "$x^$", "a_b&c%"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """101 classes, some with awkward names."""
    folder, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    classes, labels = NAMES + [f"Action number {i}" for i in range(97)], np.arange(606) % 101
    features = random.normal(size=(101, 1, 24))[labels] + 2 * random.normal(size=(606, 4, 24))
    store = write_store(folder / "s", features, [classes[label] for label in labels])
    settings = {"protocol": tbrnet.Protocol(split=1, folds=3), "running": tbrnet.Running(seeds=2)}
    return tbrnet.train_decoder(
        store, folder / "a|b_c", training=tbrnet.DecoderTraining(preset="tiny"), **settings
    )


def test_the_page_in_a_browser(run, shared_out, tmp_path):
    page_file = tbrnet.report(run, shared_out / "run", out=tmp_path / "page.html").path
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(page_file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page_file.as_uri()]
        assert not complaints and page.locator("script").count() == 0
        assert all(name in page.inner_text("body") for name in NAMES)
        assert page.locator("#scores tr").count() == 11
        assert page.locator("#examples img").count() == 3
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            boxes = (
                page.locator(".confusion")
                .first.locator(".label")
                .evaluate_all("labels => labels.map(label => label.getBoundingClientRect())")
            )
            assert len(boxes) == 101 and np.diff([box["y"] for box in boxes]).min() >= 10


def test_the_table_agrees_with_the_results(run):
    rows = tbrnet.read_csv(run.folder / "results.csv")
    first, alone, *_ = tbrnet.report(run).lines
    assert first.top1 == pytest.approx(np.mean([float(row["top1"]) for row in rows[:2]]), abs=1e-3)
    assert alone.difference == pytest.approx(alone.top1 - first.top1)
    assert alone.difference_interval[0] < alone.difference < alone.difference_interval[1]
    assert {row["label"] for row in tbrnet.read_csv(run.folder / "predictions.csv")} > set(NAMES)
    assert ",=1+1" not in (run.folder / "predictions.csv").read_text()


def test_the_papers_figures_need_the_full_data_set(run, tmp_path):
    full = tbrnet.Run(run.folder, replace(run.manifest, data_set="HMDB51"))
    figures = [line.paper for line in tbrnet.summarise([run, full], tmp_path).lines]
    assert figures == [None] * 6 + [72.8, None, None, None]


def test_a_rare_class_that_is_always_missed_halves_mean_class(tmp_path):
    features = np.random.default_rng(0).normal(size=(103, 2, 4))
    store = write_store(tmp_path / "s", features, ["fall"] * 3 + ["normal"] * 100)
    run = tbrnet.train_decoder(
        store, tmp_path / "run", training=tbrnet.DecoderTraining(decoder="linear")
    )
    summary = tbrnet.report(run)
    assert summary.lines[0].mean_class == 50
    for text in (str(summary), summary.path.read_text()):
        assert "would score 97.1 (mean class 50.0)" in text


def test_the_attention_caption_gives_the_first_segment_and_the_last(run):
    attention = details_of(run, "").attention
    assert (attention[0], attention[-1]) != (min(attention), max(attention))
    caption = f"{attention[0]:.3f} in the first segment to {attention[-1]:.3f} in the last"
    assert caption in tbrnet.report(run).path.read_text()


def test_no_report_outlives_its_scores(store, tmp_path):
    def train(**changes):
        training = tbrnet.DecoderTraining(decoder="linear", **changes)
        tbrnet.train_decoder(store, tmp_path / "out/run", training=training, overwrite=True)
        return sorted(path.name for path in tmp_path.rglob("report*"))

    train()
    for out in (None, tmp_path / "out/report.html"):
        tbrnet.report(tmp_path / "out/run", out=out)
    assert len(train()) == 6
    assert train(layers="motion") == []


def test_names_stay_text_in_markdown_and_latex():
    cells = [["model"], ["a_b&c% $x^$ <b>|"]]
    assert r"a\_b\&c% \$x^\$ \<b\>\|" in as_markdown(cells)
    assert r"a\_b\&c\% \$x\textasciicircum{}\$ \textless{}b\textgreater{}\textbar{}" in as_latex(
        cells
    )
